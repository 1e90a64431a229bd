#pragma once

#include <span>
#include <string_view>
#include <vector>

#include <fulmen/core/error.h>

#include "checkpoint/pickle_graph.h"
#include "checkpoint/tensor_view.h"

namespace fulmen::detail {

/// Typed access to a graph whose contents nobody has vouched for.
class PickleNodes {
 public:
  using Id = PickleGraph::Id;
  using Ids = std::span<const Id>;
  using Kind = PickleGraph::Kind;
  using Node = PickleGraph::Node;

  explicit PickleNodes(const PickleGraph& graph) : graph_(graph) {}

  [[noreturn]] static void damaged() { throw Error("it is damaged: an object's description makes no sense"); }

  const Node& operator[](Id id) const { return graph_.nodes[id]; }

  bool is(Kind kind, Ids ids, std::size_t index) const {
    return index < ids.size() && (*this)[ids[index]].kind == kind;
  }

  const Node& as(Kind kind, Ids ids, std::size_t index) const {
    if (!is(kind, ids, index)) damaged();
    return (*this)[ids[index]];
  }

  std::vector<std::int64_t> integers(Ids ids, std::size_t index) const {
    const std::vector<Id>& items = as(Kind::tuple, ids, index).items;
    expect_dimensions(items.size());
    std::vector<std::int64_t> numbers(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) numbers[i] = as(Kind::integer, items, i).number;
    return numbers;
  }

  /// The items of a tuple, and none for any other node.
  Ids tuple(Id id) const { return (*this)[id].kind == Kind::tuple ? Ids((*this)[id].items) : Ids(); }

  /// The dotted name of what a call calls, if it has one.
  std::string_view callee(const Node& call) const {
    return is(Kind::global, call.items, 0) ? (*this)[call.items[0]].text : std::string_view();
  }

  Ids arguments(const Node& call) const { return tuple(call.items[1]); }

 private:
  const PickleGraph& graph_;
};

}  // namespace fulmen::detail
