// Layer norm over the last dimension.
#include <ATen/ATen.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;
using Three = std::optional<std::tuple<at::Tensor, at::Tensor, at::Tensor>>;

bool is_layer_norm(const at::Tensor& input, c10::SymIntArrayRef shape, OptionalTensor weight,
                   OptionalTensor bias) {
  return has_floats(input) && input.dim() > 0 && shape.size() == 1 && shape.front() == input.size(-1) &&
         is_absent_or_vector(weight, input.size(-1)) && is_absent_or_vector(bias, input.size(-1));
}

at::Tensor given_or_filled(OptionalTensor tensor, std::int64_t size, float value) {
  return tensor && tensor->defined() ? *tensor : at::full({size}, value, at::kFloat);
}

Three layer_norm(const at::Tensor& input, c10::SymIntArrayRef shape, OptionalTensor weight,
                 OptionalTensor bias, double eps) {
  if (!is_layer_norm(input, shape, weight, bias)) return {};
  const at::Tensor dense = input.contiguous();
  const at::Tensor factors = given_or_filled(weight, input.size(-1), 1);
  const at::Tensor shifts = given_or_filled(bias, input.size(-1), 0);
  at::DimVector sizes(input.sizes());
  const at::Tensor result = empty_floats(sizes);
  sizes.back() = 1;
  const at::Tensor means = empty_floats(sizes);
  const at::Tensor scales = empty_floats(sizes);
  const Matrix from = rows_of(dense);
  const Matrix to = rows_of(result);
  constexpr std::int64_t floats_in_first_cache = 4096;
  const RowParts parts(from, at::divup(floats_in_first_cache, from.columns));
  parts.for_each([&](std::int64_t part) {
    vectorized().layer_norm(parts.of(to, part), floats_of(means) + (part * parts.size),
                            floats_of(scales) + (part * parts.size), parts.of(from, part), floats_of(factors),
                            floats_of(shifts), static_cast<float>(eps));
  });
  return std::tuple(result, means, scales);
}

Three layer_norm_backward(const at::Tensor& gradient, const at::Tensor& input, c10::SymIntArrayRef shape,
                          const at::Tensor& mean, const at::Tensor& scale, OptionalTensor weight,
                          OptionalTensor bias, std::array<bool, 3> wanted) {
  const auto is_of_rows = [&](const at::Tensor& saved) {
    return has_floats(saved) && saved.is_contiguous() && saved.numel() * input.size(-1) == input.numel();
  };
  if (!is_layer_norm(input, shape, weight, bias) || !has_floats(gradient) ||
      gradient.sizes() != input.sizes() || !is_of_rows(mean) || !is_of_rows(scale)) {
    return {};
  }
  const at::Tensor dense_input = input.contiguous();
  const at::Tensor dense_gradient = gradient.contiguous();
  const at::Tensor factors = given_or_filled(weight, input.size(-1), 1);
  const at::Tensor of_input = empty_floats(input.sizes());
  const RowParts parts(rows_of(dense_input), /*most_rows=*/128);
  const at::Tensor of_weights = at::zeros({parts.count, parts.columns}, at::kFloat);
  const at::Tensor of_biases = at::zeros({parts.count, parts.columns}, at::kFloat);
  parts.for_each([&](std::int64_t part) {
    vectorized().layer_norm_backward(
        parts.of(rows_of(of_input), part), rows_of(of_weights).row(part), rows_of(of_biases).row(part),
        parts.of(rows_of(dense_gradient), part), parts.of(rows_of(dense_input), part),
        floats_of(mean) + (part * parts.size), floats_of(scale) + (part * parts.size), floats_of(factors));
  });
  return std::tuple(wanted[0] ? of_input : at::Tensor(),
                    wanted[1] ? sum_of_rows(rows_of(of_weights)) : at::Tensor(),
                    wanted[2] ? sum_of_rows(rows_of(of_biases)) : at::Tensor());
}

}  // namespace

void route_layer_norm() {
  route<at::_ops::native_layer_norm, layer_norm>();
  route<at::_ops::native_layer_norm_backward, layer_norm_backward>();
}

}  // namespace fulmen::detail
