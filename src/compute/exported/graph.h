#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

// The operators of an exported model, in the order in which they run.
namespace fulmen::detail {

/// A value's place among those of its graph.
using Slot = std::size_t;

/// What a node takes or gives.
struct Operand {
  enum class Kind : std::uint8_t { constant, element_type, tensor, number, list };

  Kind kind = Kind::constant;
  /// For a constant or an element type.
  c10::IValue constant = {};
  /// For a tensor or a number, which exist only while the graph runs.
  Slot slot = 0;
  std::vector<Operand> items = {};
  /// Where a tensor is defined: its dimensions in the export, from that with the largest stride down.
  std::vector<std::int64_t> dim_order = {};

  bool is_computed() const { return kind == Kind::tensor || kind == Kind::number; }
  bool is_none() const { return kind == Kind::constant && constant.isNone(); }
};

/// Calls `visit` on each of `operands` that is no list, and on the items of those that are.
template <class Operands, class Visit>
void for_each_leaf(Operands& operands, const Visit& visit) {
  for (auto& operand : operands) {
    operand.kind == Operand::Kind::list ? for_each_leaf(operand.items, visit) : visit(operand);
  }
}

template <class Visit>
void for_each_slot(const std::vector<Operand>& operands, const Visit& visit) {
  for_each_leaf(operands, [&](const Operand& leaf) {
    if (leaf.is_computed()) visit(leaf.slot);
  });
}

/// A model's output as `ExportedModule::run` gives it.
inline at::Tensor output_tensor(const c10::IValue& output) {
  if (output.isScalar()) return c10::scalar_to_tensor(output.toScalar());
  return output.isTensor() ? output.toTensor() : at::Tensor();
}

struct Node;

struct Graph {
  std::vector<Operand> inputs;
  std::vector<Node> nodes;
  std::vector<Operand> outputs;
  std::size_t slots = 0;
  /// What a file calls each slot.
  std::vector<std::string> names = {};
};

struct Node {
  enum class Kind : std::uint8_t {
    /// An operator of LibTorch's dispatcher. The inputs follow its schema.
    dispatch,
    /// Python's arithmetic, on sizes.
    arithmetic,
    /// Gives its inputs.
    identity,
    // These run `graphs`. Their inputs are their settings, and then what they pass on.
    grad_mode,
    autocast,
    cond,
    while_loop,
    // No file has these.
    /// Runs `recomputed` through `fulmen::recompute`.
    recompute,
    /// Gives what `function` makes of its inputs.
    function,
  };

  Kind kind = Kind::identity;
  /// As in "aten::linear" or "floordiv".
  std::string name = {};
  std::optional<c10::OperatorHandle> op = std::nullopt;
  std::vector<Operand> inputs = {};
  std::vector<Operand> outputs = {};
  std::vector<Graph> graphs = {};
  /// A backward pass may need it after the model has dropped this graph.
  std::shared_ptr<const Graph> recomputed = nullptr;
  std::function<c10::IValue(const std::vector<c10::IValue>&)> function = nullptr;
  /// The innermost Python module that made the call, and its class.
  std::string module = {};
  std::string module_class = {};
  /// What Python's code has called, as in "float". A decomposed graph has several nodes for one such call.
  std::string python_call = {};
  /// What the call comes from, if that has a backward pass that no export holds.
  enum class LostBackward : std::uint8_t { none, function, checkpoint } lost_backward = LostBackward::none;
  /// Set once the operator has refused tensors of two precisions.
  std::shared_ptr<std::atomic<bool>> needs_one_type = nullptr;
  /// Which statistics a norm takes from its input.
  enum class Statistics : std::uint8_t { none, of_batch, of_instance } statistics = Statistics::none;
  /// The values that no later node needs.
  std::vector<Slot> last_uses = {};
};

/// Whether a node passes its last inputs on to inner graphs, and from which one on.
inline std::optional<std::size_t> first_passed_input(const Node& node) {
  switch (node.kind) {
    case Node::Kind::while_loop: return 0;
    case Node::Kind::grad_mode:
    case Node::Kind::cond: return 1;
    case Node::Kind::autocast: return 4;
    default: return std::nullopt;
  }
}

/// Null unless the node calls an operator that has an argument of that name.
inline const Operand* argument_of(const Node& node, const char* name) {
  const std::optional<int> index = node.op ? node.op->schema().argumentIndexWithName(name) : std::nullopt;
  return index ? &node.inputs[*index] : nullptr;
}

/// For each slot, whether it is a tensor that follows from the values of the inputs for which `sources`
/// holds.
std::vector<bool> dependent_slots(const Graph& graph, const std::vector<bool>& sources);
/// Those of the inputs that a node passes on.
std::vector<bool> passed_on(const Node& node, const std::vector<bool>& dependent);

/// Calls `visit` on each node, those of inner graphs included.
template <class AnyGraph, class Visit>
void for_each_node(AnyGraph& graph, const Visit& visit) {
  for (auto& node : graph.nodes) {
    visit(node);
    for (auto& inner : node.graphs) for_each_node(inner, visit);
  }
}

}  // namespace fulmen::detail
