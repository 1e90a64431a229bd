#include "compute/exported/retarget.h"

#include <algorithm>

#include <torch/types.h>

#include <fulmen/exported/exported_module.h>

#include "base/core/conversion.h"

namespace fulmen {
namespace detail {
namespace {

bool is_usual_float(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.element_size() > 1;
}

/// Whether the model's author has asked for the export's type, as for positions that bfloat16 cannot count.
bool wants_precision(const Node& node) {
  return node.python_call == "float" ||
         (node.kind == Node::Kind::autocast && node.inputs.size() > 2 && node.inputs[2].constant == false);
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
  if (constant.isDevice() && constant.toDevice().type() == from.device.type()) return to.device;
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

void retarget(Graph& graph, const Target& from, const Target& to, const std::vector<bool>& learned) {
  const std::vector<bool> dependent = dependent_slots(graph, learned);
  for (Node& node : graph.nodes) {
    bool is_learned = false;
    for_each_slot(node.inputs, [&](Slot slot) { is_learned = is_learned || dependent[slot]; });
    // `view` with a type reads the same bits in another way.
    const bool keeps_type = (to.is_narrower_than(from) && wants_precision(node)) || node.name == "aten::view";
    const Target own{to.device, keeps_type ? from.type : to.type};
    const Target of_types = to.is_narrower_than(from) && !is_learned ? from : own;
    for (Graph& inner : node.graphs) retarget(inner, from, own, passed_on(node, dependent));
    if (node.kind == Node::Kind::autocast) {
      const c10::IValue exported = c10::DeviceTypeName(from.device.type(), /*lower_case=*/true);
      if (!node.inputs.empty() && node.inputs[0].constant == exported)
        node.inputs[0].constant = to.device.str();
      continue;
    }
    for_each_leaf(node.inputs, [&](Operand& input) {
      input.constant = input.kind == Operand::Kind::element_type
                           ? c10::IValue(retargeted(input.constant.toScalarType(), from, of_types))
                           : retargeted(input.constant, from, own);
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
