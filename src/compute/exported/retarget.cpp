#include "compute/exported/retarget.h"

#include <algorithm>

#include <torch/types.h>

#include <fulmen/exported/exported_module.h>

#include "base/core/conversion.h"

namespace fulmen {
namespace detail {
namespace {

bool is_usual_float(const at::Tensor& tensor) {
  return tensor.defined() && is_computable_float(tensor.scalar_type());
}

}  // namespace

at::Tensor leading_tensor(const torch::nn::Module& module) {
  // A buffer may keep its type when the parameters change theirs.
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    auto found = std::ranges::find_if(tensors, is_usual_float);
    if (found == tensors.end()) found = std::ranges::find_if(tensors, &at::Tensor::is_complex);
    if (found != tensors.end()) return *found;
  }
  return {};
}

Target target_of(const at::Tensor& leader, const std::vector<at::Tensor>& inputs, const Target& exported) {
  const auto input = std::ranges::find_if(inputs, is_usual_float);
  const at::Tensor& example = leader.defined() || input == inputs.end() ? leader : *input;
  if (example.defined()) return {example.device(), c10::toRealValueType(example.scalar_type())};
  return {!inputs.empty() && inputs[0].defined() ? inputs[0].device() : at::kCPU, exported.type};
}

at::ScalarType retargeted(at::ScalarType type, const Target& from, const Target& to) {
  return c10::toRealValueType(type) == from.type ? type_following(type, to.type) : type;
}

c10::IValue retargeted(const c10::IValue& constant, const Target& from, const Target& to) {
  // An export on a GPU may have made some values on the CPU. They will meet constants, which have all moved.
  if (constant.isDevice() && !constant.toDevice().is_meta()) return to.device;
  if (constant.isDouble() && std::abs(constant.toDouble()) == largest_of(from.type)) {
    return std::copysign(largest_of(to.type), constant.toDouble());
  }
  return constant;
}

at::Tensor retargeted(const at::Tensor& constant, const Target& from, const Target& to) {
  at::Tensor moved = constant.to(to.device);
  const at::ScalarType type = retargeted(moved.scalar_type(), from, to);
  if (type == moved.scalar_type() || moved.is_complex()) return moved.to(type);
  const double largest = std::min(largest_of(from.type), largest_of(to.type));
  return torch::where(moved.isinf(), moved, moved.clamp(-largest, largest)).to(type);
}

void retarget(Graph& graph, const Target& from, const Target& to) {
  for (Node& node : graph.nodes) {
    // `view` with a type reads the same bits in another way.
    const Target& of_types = to.is_narrower_than(from) || node.name == "aten::view" ? from : to;
    for (Graph& inner : node.graphs) retarget(inner, from, to);
    if (node.kind == Node::Kind::autocast) {
      const c10::IValue exported = c10::DeviceTypeName(from.device.type(), /*lower_case=*/true);
      if (!node.inputs.empty() && node.inputs[0].constant == exported)
        node.inputs[0].constant = to.device.str();
      continue;
    }
    for_each_leaf(node.inputs, [&](Operand& input) {
      input.constant = input.kind == Operand::Kind::element_type
                           ? c10::IValue(retargeted(input.constant.toScalarType(), from, of_types))
                           : retargeted(input.constant, from, to);
    });
  }
}

}  // namespace detail

void ExportedModule::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  to(device, non_blocking);
  to(dtype, non_blocking);
}

void ExportedModule::to(torch::Dtype dtype, bool non_blocking) {
  std::vector<at::Tensor> tensors = parameters();
  std::ranges::copy(buffers(), std::back_inserter(tensors));
  detail::convert_in_place(tensors, [&](const at::Tensor& tensor) {
    return tensor.to(detail::type_following(tensor.scalar_type(), dtype), non_blocking);
  });
}

}  // namespace fulmen
