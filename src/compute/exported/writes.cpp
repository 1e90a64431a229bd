#include "compute/exported/writes.h"

#include <algorithm>
#include <numeric>

#include <c10/util/strides.h>

#include <fulmen/core/error.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

bool depends_on_layout(const Node& node) {
  constexpr auto names =
      std::to_array<std::string_view>({"aten::contiguous", "aten::flatten", "aten::ravel", "aten::reshape",
                                       "aten::reshape_as", "aten::view_as"});
  return std::ranges::count(names, node.name) > 0;
}

/// Each tensor goes by the slot of the one that it is a view of.
struct Writes {
  explicit Writes(const Graph& graph) : bases(graph.slots) {
    std::iota(bases.begin(), bases.end(), 0);
    for (const Node& node : graph.nodes) {
      for (const Graph& inner : node.graphs) follow_into(inner, node);
      for (std::size_t i = 0; node.op && i < node.inputs.size(); ++i) follow(node, i);
    }
  }

  void write(Slot slot) {
    written.insert(bases[slot]);
    if (reshaped.contains(bases[slot])) written_after_reshape.insert(bases[slot]);
  }

  void follow(const Node& node, std::size_t index) {
    const c10::AliasInfo* alias = node.op->schema().arguments()[index].alias_info();
    const Operand& input = node.inputs[index];
    if (alias == nullptr) return;
    if (alias->isWrite()) for_each_slot({input}, [&](Slot slot) { write(slot); });
    if (input.kind != Operand::Kind::tensor) return;
    if (depends_on_layout(node)) reshaped.insert(bases[input.slot]);
    for_each_slot(node.outputs, [&](Slot slot) { bases[slot] = bases[input.slot]; });
  }

  void follow_into(const Graph& inner, const Node& node) {
    const Writes within(inner);
    const std::size_t first = first_passed_input(node).value_or(0);
    for (std::size_t i = 0; i < inner.inputs.size() && first + i < node.inputs.size(); ++i) {
      const Operand& given = node.inputs[first + i];
      if (!given.is_computed() || !inner.inputs[i].is_computed()) continue;
      const Slot own = inner.inputs[i].slot;
      if (within.written.contains(own)) write(given.slot);
      if (within.reshaped.contains(own)) reshaped.insert(bases[given.slot]);
      if (within.written_after_reshape.contains(own)) written_after_reshape.insert(bases[given.slot]);
      for (std::size_t k = 0; k < std::min(inner.outputs.size(), node.outputs.size()); ++k) {
        const bool is_view = inner.outputs[k].is_computed() && within.bases[inner.outputs[k].slot] == own;
        if (is_view && node.outputs[k].is_computed()) bases[node.outputs[k].slot] = bases[given.slot];
      }
    }
  }

  std::vector<Slot> bases;
  std::set<Slot> written;
  std::set<Slot> reshaped;
  std::set<Slot> written_after_reshape;
};

}  // namespace

Node layout_node(const Operand& tensor, bool is_state, const std::string& module) {
  const auto in_layout = [order = tensor.dim_order, is_state](const std::vector<c10::IValue>& given) {
    const at::Tensor& values = given.front().toTensor();
    if (values.dim() != std::ssize(order) || values.numel() == 0) return values;
    const at::Tensor ordered = values.permute(order);
    // The strides of a dimension of size 1 count too, as later operators choose their layout by them.
    if (ordered.strides().equals(c10::contiguous_strides(ordered.sizes()))) return values;
    if (is_state && ordered.is_contiguous()) return values;
    if (is_state) {
      throw Error("the model writes to a view of a weight (", tensor_text(values),
                  "), which needs the layout of the export; turn channels_last off");
    }
    std::vector<std::int64_t> inverse(order.size());
    for (std::size_t i = 0; i < order.size(); ++i) inverse[order[i]] = static_cast<std::int64_t>(i);
    return ordered.contiguous().view(-1).view(ordered.sizes()).permute(inverse);
  };
  return {.kind = Node::Kind::function,
          .name = "contiguous",
          .inputs = {tensor},
          .outputs = {tensor},
          .function = in_layout,
          .module = module};
}

std::set<std::size_t> changed_inputs(const Graph& graph) {
  const Writes writes(graph);
  std::set<std::size_t> changed;
  for (std::size_t i = 0; i < graph.inputs.size(); ++i) {
    for_each_slot({graph.inputs[i]}, [&](Slot slot) {
      if (writes.written.contains(slot)) changed.insert(i);
    });
  }
  return changed;
}

std::vector<bool> dependent_outputs(const Graph& graph, const std::vector<bool>& sources) {
  const std::vector<Slot> bases = Writes(graph).bases;
  std::vector<bool> dependent(graph.slots);
  const auto mark = [&](Slot slot) { dependent[bases[slot]] = true; };
  const auto any_depends = [&](const std::vector<Operand>& operands) {
    bool depends = false;
    for_each_slot(operands, [&](Slot slot) { depends = depends || dependent[bases[slot]]; });
    return depends;
  };
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i]) for_each_slot({graph.inputs[i]}, mark);
  }
  for (const Node& node : graph.nodes) {
    if (node.name == "aten::sym_size" || node.name == "aten::sym_numel" || !any_depends(node.inputs))
      continue;
    // Python's losses call this, and an export then takes its results for the tensors themselves.
    if (node.name == "aten::broadcast_tensors" && node.outputs.size() == 1) {
      const std::vector<Operand>& given = node.inputs.front().items;
      const std::vector<Operand>& results = node.outputs.front().items;
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (given.size() != results.size() || any_depends({given[i]})) for_each_slot({results[i]}, mark);
      }
      continue;
    }
    for_each_slot(node.outputs, mark);  // One that is written to in place is among them.
    if (node.outputs.empty() && node.op && node.op->schema().is_mutable()) for_each_slot(node.inputs, mark);
  }
  std::vector<bool> outputs;
  outputs.reserve(graph.outputs.size());
  for (const Operand& output : graph.outputs) outputs.push_back(any_depends({output}));
  return outputs;
}

void pin_layouts(Graph& graph, const std::vector<bool>& is_state) {
  const std::set<Slot> pinned = Writes(graph).written_after_reshape;
  const auto is_pinned = [&](const Operand& value) {
    return value.kind == Operand::Kind::tensor && pinned.contains(value.slot);
  };
  std::vector<Node> nodes;
  for (std::size_t i = 0; i < std::min(graph.inputs.size(), is_state.size()); ++i) {
    if (is_pinned(graph.inputs[i])) nodes.push_back(layout_node(graph.inputs[i], is_state[i], ""));
  }
  for (Node& node : graph.nodes) {
    for (Graph& inner : node.graphs) pin_layouts(inner, {});
    std::vector<Node> after;
    for_each_leaf(node.outputs, [&](const Operand& output) {
      if (is_pinned(output)) after.push_back(layout_node(output, false, node.module));
    });
    nodes.push_back(std::move(node));
    std::ranges::move(after, std::back_inserter(nodes));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace fulmen::detail
