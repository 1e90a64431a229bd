// For a small tensor, LibTorch spends longer on setting up its loop than in it. Its tanh is slow at any size.
#include "graph/routes.h"
#include "graph/vector_kernels.h"

namespace fulmen::detail {
namespace {

/// Applies `kernel` to tensors that have one layout, and gives the result that layout too.
template <auto kernel, class... Others>
std::optional<at::Tensor> elementwise(const at::Tensor& first, const Others&... others) {
  if (!has_floats(first) || !first.is_non_overlapping_and_dense() ||
      !(... &&
        (has_floats(others) && others.sizes() == first.sizes() && others.strides() == first.strides()))) {
    return {};
  }
  at::Tensor result = at::detail::empty_strided_cpu(first.sizes(), first.strides(), at::kFloat);
  in_parallel(first.numel(), work_of_an_element, [&](std::int64_t begin, std::int64_t end) {
    kernel(end - begin, floats_of(result) + begin, floats_of(first) + begin, (floats_of(others) + begin)...);
  });
  return result;
}

std::optional<at::Tensor> relu_backward(const at::Tensor& gradient, const at::Tensor& output,
                                        const at::Scalar& threshold) {
  return threshold.equal(0) ? elementwise<vectorized::relu_backward>(gradient, output) : std::nullopt;
}

}  // namespace

void route_activations(torch::Library& library) {
  route<at::_ops::relu, elementwise<vectorized::relu>>(library);
  route<at::_ops::threshold_backward, relu_backward>(library);
  route<at::_ops::tanh, elementwise<vectorized::tanh>>(library);
  route<at::_ops::tanh_backward, elementwise<vectorized::tanh_backward, at::Tensor>>(library);
}

}  // namespace fulmen::detail
