#include "compute/exported/mixed_types.h"

#include <torch/types.h>

#include "base/core/conversion.h"
#include "base/core/dispatch.h"

namespace fulmen::detail {
namespace {

using Stack = std::vector<c10::IValue>;

/// A number that stands for a tensor has no say in the type.
bool has_own_float_type(const at::Tensor& tensor) {
  return tensor.defined() && is_computable_float(tensor.scalar_type()) &&
         !tensor.unsafeGetTensorImpl()->is_wrapped_number();
}

struct Types {
  std::optional<at::ScalarType> narrow;
  std::optional<at::ScalarType> wide;

  void note(const c10::IValue& argument) {
    if (argument.isTensorList()) {
      for (const c10::IValue& item : argument.toListRef()) note(item);
    } else if (argument.isTensor() && has_own_float_type(argument.toTensor())) {
      (argument.toTensor().element_size() == 2 ? narrow : wide) = argument.toTensor().scalar_type();
    }
  }
};

void narrow_extremes(Stack& stack, at::ScalarType narrow) {
  for (c10::IValue& argument : stack) {
    const at::Tensor tensor = argument.isTensor() ? argument.toTensor() : at::Tensor();
    const bool is_number =
        tensor.defined() && tensor.dim() == 0 && tensor.is_cpu() && tensor.is_floating_point();
    if (!is_number && !argument.isDouble()) continue;
    const double value = is_number ? tensor.item<double>() : argument.toDouble();
    if (std::abs(value) != largest_of(at::kFloat)) continue;
    const double extreme = std::copysign(largest_of(narrow), value);
    argument = is_number ? c10::IValue(torch::full_like(tensor, extreme)) : c10::IValue(extreme);
  }
}

bool lacks_narrow_kernels(const std::string& name) {
  return name.starts_with("aten::fft_") || name == "aten::stft" || name == "aten::view_as_complex" ||
         name == "aten::complex" || name == "aten::polar";
}

std::optional<at::ScalarType> written_type(const c10::FunctionSchema& schema, const Stack& stack) {
  for (std::size_t i = 0; const c10::Argument& argument : schema.arguments()) {
    const c10::IValue& given = stack[i++];
    if (is_written(argument) && given.isTensor() && has_own_float_type(given.toTensor()))
      return given.toTensor().scalar_type();
  }
  return std::nullopt;
}

void convert_arguments(const c10::FunctionSchema& schema, Stack& stack, at::ScalarType type,
                       std::size_t first = 0) {
  for (std::size_t i = first; i < stack.size(); ++i) {
    const auto convert = [&, is_mask = schema.arguments()[i].name().ends_with("mask")](at::Tensor tensor) {
      if (has_own_float_type(tensor)) tensor = is_mask ? keeping_extremes(tensor, type) : tensor.to(type);
      return tensor;
    };
    if (stack[i].isTensor()) stack[i] = convert(stack[i].toTensor());
    if (!stack[i].isTensorList()) continue;
    std::vector<at::Tensor> tensors = stack[i].toTensorVector();
    std::ranges::transform(tensors, tensors.begin(), convert);
    stack[i] = std::move(tensors);
  }
}

}  // namespace

void call_operator(const Node& node, Stack& stack) {
  Types types;
  for (const c10::IValue& argument : stack) types.note(argument);
  if (types.narrow) narrow_extremes(stack, *types.narrow);
  if (types.narrow && lacks_narrow_kernels(node.name)) {
    convert_arguments(node.op->schema(), stack, types.wide.value_or(at::kFloat));
    types.narrow.reset();
  }
  if (!types.narrow || !types.wide) {
    node.op->callBoxed(stack);
    return;
  }
  const c10::FunctionSchema& schema = node.op->schema();
  const std::optional<at::ScalarType> written = written_type(schema, stack);
  const bool is_norm = node.name.find("_norm") != std::string::npos;
  const bool is_loss =
      node.name.find("_loss") != std::string::npos || node.name.find("entropy") != std::string::npos;
  if ((is_norm || is_loss) && written != types.narrow)
    convert_arguments(schema, stack, *types.wide, is_norm ? 1 : 0);
  if (!*node.needs_one_type) {
    Stack arguments = stack;
    try {
      node.op->callBoxed(stack);
      return;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      stack = std::move(arguments);
    }
  }
  convert_arguments(schema, stack, written.value_or(*types.narrow));
  node.op->callBoxed(stack);
  *node.needs_one_type = true;
}

}  // namespace fulmen::detail
