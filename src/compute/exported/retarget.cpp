#include "compute/exported/retarget.h"

#include <algorithm>

#include <ATen/Dispatch.h>
#include <torch/types.h>

#include <fulmen/exported/exported_module.h>

namespace fulmen {
namespace detail {
namespace {

bool is_usual_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.element_size() > 1;
}

double largest_of(at::ScalarType type) {
  return AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "largest_of", [] {
    return static_cast<double>(std::numeric_limits<scalar_t>::max());
  });
}

/// Whether the model's author has asked for the export's type, as for positions that bfloat16 cannot count.
bool wants_precision(const Node& node) {
  return node.is_float_call ||
         (node.kind == Node::Kind::autocast && node.inputs.size() > 2 && node.inputs[2].constant == false);
}

}  // namespace

at::Tensor leading_tensor(const torch::nn::Module& module) {
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    if (const auto found = std::ranges::find_if(tensors, is_usual_float); found != tensors.end())
      return *found;
  }
  return {};
}

Target target_of(const at::Tensor& leader, const std::vector<at::Tensor>& inputs, const Target& exported) {
  const auto input = std::ranges::find_if(inputs, is_usual_float);
  const at::Tensor& example = leader.defined() || input == inputs.end() ? leader : *input;
  if (example.defined()) return {example.device(), example.scalar_type()};
  return {!inputs.empty() && inputs[0].defined() ? inputs[0].device() : at::kCPU, exported.type};
}

c10::IValue retargeted(const c10::IValue& constant, const Target& from, const Target& to) {
  if (constant.isDevice() && constant.toDevice().type() == from.device.type()) return to.device;
  if (constant.isDouble() && std::abs(constant.toDouble()) == largest_of(from.type)) {
    return std::copysign(largest_of(to.type), constant.toDouble());
  }
  return constant;
}

at::Tensor retargeted(const at::Tensor& constant, const Target& from, const Target& to) {
  at::Tensor moved = constant.to(to.device);
  if (moved.scalar_type() != from.type || from.type == to.type) return moved;
  const double largest = std::min(largest_of(from.type), largest_of(to.type));
  return torch::where(moved.isinf(), moved, moved.clamp(-largest, largest)).to(to.type);
}

void retarget(Graph& graph, const Target& from, const Target& to) {
  const bool narrows = c10::elementSize(to.type) < c10::elementSize(from.type);
  for (Node& node : graph.nodes) {
    // `view` with a type reads the same bits in another way.
    const bool keeps_type = (narrows && wants_precision(node)) || node.name == "aten::view";
    const Target own{to.device, keeps_type ? from.type : to.type};
    for (Graph& inner : node.graphs) retarget(inner, from, own);
    if (node.kind == Node::Kind::autocast) {
      const c10::IValue exported = c10::DeviceTypeName(from.device.type(), /*lower_case=*/true);
      if (!node.inputs.empty() && node.inputs[0].constant == exported)
        node.inputs[0].constant = to.device.str();
      continue;
    }
    for_each_leaf(node.inputs, [&](Operand& input) {
      const bool is_main_type = input.kind == Operand::Kind::element_type && input.constant == from.type;
      input.constant = is_main_type ? own.type : retargeted(input.constant, from, own);
    });
  }
}

}  // namespace detail

void ExportedModule::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  to(device, non_blocking);
  to(dtype, non_blocking);
}

void ExportedModule::to(torch::Dtype dtype, bool non_blocking) {
  for (const auto& tensors : {parameters(), buffers()}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.is_floating_point()) tensor.set_data(tensor.detach().to(dtype, non_blocking));
    }
  }
}

}  // namespace fulmen
