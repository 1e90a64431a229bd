#include "compute/exported/channels_last.h"

#include <map>
#include <set>

#include "base/core/dispatch.h"
#include "compute/exported/writes.h"

namespace fulmen::detail {
namespace {

bool gives_images(const Node& node) {
  return !node.outputs.empty() && node.outputs.front().kind == Operand::Kind::tensor &&
         node.outputs.front().dim_order.size() == 4;
}

bool is_convolution(const Node& node) {
  return (node.name == "aten::conv2d" || node.name == "aten::convolution") && gives_images(node) &&
         node.inputs.front().kind == Operand::Kind::tensor;
}

/// It makes no view, and its values do not depend on the layout.
bool is_indifferent(const Node& node) {
  static const std::set<std::string_view> known = {"adaptive_avg_pool2d",
                                                   "avg_pool2d",
                                                   "batch_norm",
                                                   "cat",
                                                   "conv2d",
                                                   "conv_transpose2d",
                                                   "convolution",
                                                   "gelu",
                                                   "group_norm",
                                                   "hardsigmoid",
                                                   "hardsigmoid_",
                                                   "hardswish",
                                                   "hardswish_",
                                                   "hardtanh",
                                                   "hardtanh_",
                                                   "leaky_relu",
                                                   "leaky_relu_",
                                                   "max_pool2d",
                                                   "mean",
                                                   "relu6",
                                                   "relu6_",
                                                   "silu",
                                                   "silu_",
                                                   "sym_size",
                                                   "upsample_bilinear2d",
                                                   "upsample_nearest2d"};
  if (!node.op || node.op->hasTag(at::Tag::nondeterministic_seeded)) return false;
  return node.op->hasTag(at::Tag::pointwise) || known.contains(bare_name(node.name));
}

Node arranging_node(const Operand& images, Slot result, const std::string& module) {
  const auto arrange = [](const std::vector<c10::IValue>& given) {
    const at::Tensor& values = given.front().toTensor();
    // LibTorch's batch norm can mistake the layout of a single image.
    if (values.dim() != 4 || values.size(0) < 2) return values;
    // Unlike `contiguous`, `to` sets the strides of a tensor with one channel too.
    constexpr auto layout = at::MemoryFormat::ChannelsLast;
    return values.size(1) > 1 ? values.contiguous(layout) : values.to(values.options(), false, false, layout);
  };
  return {.kind = Node::Kind::function,
          .name = "contiguous",
          .inputs = {images},
          .outputs = {{.kind = Operand::Kind::tensor, .slot = result}},
          .function = arrange,
          .module = module};
}

}  // namespace

void convolve_with_channels_last(Graph& graph) {
  std::vector<Node> nodes;
  /// The tensors whose layout may differ from the export's, as they were defined.
  std::map<Slot, Operand> rearranged;
  const auto restore = [&](const std::vector<Operand>& operands, const std::string& module) {
    for_each_slot(operands, [&](Slot slot) {
      if (const auto entry = rearranged.extract(slot))
        nodes.push_back(layout_node(entry.mapped(), false, module));
    });
  };
  for (Node& node : graph.nodes) {
    if (!is_indifferent(node)) restore(node.inputs, node.module);
    bool rearranges = is_convolution(node);
    if (rearranges) {
      nodes.push_back(arranging_node(node.inputs.front(), graph.slots, node.module));
      node.inputs.front().slot = graph.slots++;
    } else if (node.op && node.op->schema().is_mutable()) {
      rearranges =
          node.inputs.front().kind == Operand::Kind::tensor && rearranged.contains(node.inputs.front().slot);
    } else {
      for_each_slot(node.inputs, [&](Slot slot) { rearranges |= rearranged.contains(slot); });
    }
    for_each_leaf(node.outputs, [&](const Operand& output) {
      if (rearranges && output.dim_order.size() > 1) rearranged[output.slot] = output;
    });
    nodes.push_back(std::move(node));
  }
  restore(graph.outputs, "");
  graph.nodes = std::move(nodes);
}

}  // namespace fulmen::detail
