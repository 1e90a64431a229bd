#pragma once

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
    /// Runs `recomputed` through `fulmen::recompute`. No file has it.
    recompute,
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
  /// The innermost Python module that made the call, and its class.
  std::string module = {};
  std::string module_class = {};
  /// Whether Python's call was `.float()`, and so names its type on purpose.
  bool is_float_call = false;
  /// Whether the call seems to come from a `torch.autograd.Function`, whose `backward` no export holds.
  bool has_lost_backward = false;
  /// Which statistics a norm takes from its input.
  enum class Statistics : std::uint8_t { none, of_batch, of_instance } statistics = Statistics::none;
  /// The values that no later node needs.
  std::vector<Slot> last_uses = {};
};

/// Calls `visit` on each node, those of inner graphs included.
template <class AnyGraph, class Visit>
void for_each_node(AnyGraph& graph, const Visit& visit) {
  for (auto& node : graph.nodes) {
    visit(node);
    for (auto& inner : node.graphs) for_each_node(inner, visit);
  }
}

}  // namespace fulmen::detail
