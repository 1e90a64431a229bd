#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/formats/bytes.h"
#include "base/formats/tensors.h"
#include "base/formats/unread.h"

namespace fulmen::detail {

/// The objects that a pickle describes. Calls are noted, never made. The accessors check each kind, as a file
/// may hold anything.
struct PickleGraph {
  using Id = std::uint32_t;
  using Ids = std::span<const Id>;

  enum class Kind : std::uint8_t {
    none,
    boolean,
    integer,
    large_integer,  // Past 64 bits, so it has no number.
    real,
    text,
    global,
    tuple,
    list,
    dict,     // Items alternate between key and value.
    storage,  // The item is the tuple that identifies it.
    call,     // The items are the callable and its arguments, then any that were added to the result.
  };

  struct Node {
    Kind kind = Kind::none;
    /// For a call, what adding items has shown the result to be: a list or a dict.
    Kind container = Kind::none;
    std::uint8_t depth = 0;
    /// What `build` gave it, or the node of None.
    Id state = 0;
    std::int64_t number = 0;
    std::string text = {};
    std::vector<Id> items = {};
  };

  [[noreturn]] static void damaged() { throw Error("it is damaged: an object's description makes no sense"); }

  const Node& operator[](Id id) const { return nodes[id]; }

  bool is(Kind kind, Ids ids, std::size_t index) const {
    return index < ids.size() && nodes[ids[index]].kind == kind;
  }

  const Node& as(Kind kind, Ids ids, std::size_t index) const {
    if (!is(kind, ids, index)) damaged();
    return nodes[ids[index]];
  }

  std::vector<std::int64_t> integers(Ids ids, std::size_t index) const {
    const std::vector<Id>& items = as(Kind::tuple, ids, index).items;
    expect_dimensions(items.size());
    std::vector<std::int64_t> numbers(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) numbers[i] = as(Kind::integer, items, i).number;
    return numbers;
  }

  /// The items of a tuple, and none for any other node.
  Ids tuple(Id id) const { return nodes[id].kind == Kind::tuple ? Ids(nodes[id].items) : Ids(); }

  /// The dotted name of what a call calls, if it has one.
  std::string_view callee(const Node& call) const {
    return is(Kind::global, call.items, 0) ? nodes[call.items[0]].text : std::string_view();
  }

  Ids arguments(const Node& call) const { return tuple(call.items[1]); }

  std::vector<Node> nodes;
  Id root = 0;
  std::uint64_t size = 0;
};

/// Reads one pickle, up to and including its end.
PickleGraph parse_pickle(Cursor& bytes);

/// The bytes in each storage that the pickle names, and the size of their elements.
struct StorageSize {
  std::uint64_t bytes;
  std::uint64_t element;
};
std::map<std::string, StorageSize> storages_of(const PickleGraph& graph);

/// Gives a storage's memory, in a tensor of any type. It is called once for each storage that is used.
using LoadStorage = std::function<at::Tensor(const std::string& key)>;

/// The plain data in the graph.
Value unpickle(const PickleGraph& graph, const LoadStorage& load, const OnUnread& on_unread = refuse_unread);

}  // namespace fulmen::detail
