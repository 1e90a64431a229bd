// For a small tensor, LibTorch spends longer on setting up its loop than in it. Its
// exponentials are slow at any size.
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

/// With the strides that LibTorch's own result would have. Those of a dimension of size 1 decide the layout
/// of a later convolution.
at::Tensor result_like(const at::Tensor& input) {
  for (const auto layout : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    if (input.is_contiguous(layout)) return at::detail::empty_cpu(input.sizes(), at::kFloat, false, layout);
  }
  return at::detail::empty_strided_cpu(input.sizes(), input.strides(), at::kFloat);
}

/// Applies `kernel` to tensors that have one layout.
template <auto kernel, class... Others>
std::optional<at::Tensor> elementwise(const at::Tensor& first, const Others&... others) {
  if (!has_floats(first) || !first.is_non_overlapping_and_dense() ||
      !(... &&
        (has_floats(others) && others.sizes() == first.sizes() && others.strides() == first.strides()))) {
    return {};
  }
  at::Tensor result = result_like(first);
  in_parallel(first.numel(), work_of_an_element, [&](std::int64_t begin, std::int64_t end) {
    (vectorized().*kernel)(end - begin, floats_of(result) + begin, floats_of(first) + begin,
                           (floats_of(others) + begin)...);
  });
  return result;
}

std::optional<at::Tensor> relu_backward(const at::Tensor& gradient, const at::Tensor& output,
                                        const at::Scalar& threshold) {
  return threshold.equal(0) ? elementwise<&VectorKernels::relu_backward>(gradient, output) : std::nullopt;
}

std::optional<at::Tensor> gelu(const at::Tensor& input, std::string_view approximation) {
  if (approximation == "tanh") return elementwise<&VectorKernels::tanh_gelu>(input);
  return approximation == "none" ? elementwise<&VectorKernels::gelu>(input) : std::nullopt;
}

std::optional<at::Tensor> gelu_backward(const at::Tensor& gradient, const at::Tensor& input,
                                        std::string_view approximation) {
  if (approximation == "tanh") return elementwise<&VectorKernels::tanh_gelu_backward>(gradient, input);
  return approximation == "none" ? elementwise<&VectorKernels::gelu_backward>(gradient, input) : std::nullopt;
}

}  // namespace

void route_activations() {
  route<at::_ops::gelu, gelu>();
  route<at::_ops::gelu_backward, gelu_backward>();
  route<at::_ops::silu, elementwise<&VectorKernels::silu>>();
  route<at::_ops::silu_backward, elementwise<&VectorKernels::silu_backward, at::Tensor>>();
  route<at::_ops::relu, elementwise<&VectorKernels::relu>>();
  route<at::_ops::threshold_backward, relu_backward>();
  route<at::_ops::tanh, elementwise<&VectorKernels::tanh>>();
  route<at::_ops::tanh_backward, elementwise<&VectorKernels::tanh_backward, at::Tensor>>();
}

}  // namespace fulmen::detail
