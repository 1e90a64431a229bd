// LibTorch's layers, exported models and TorchScript all call `batch_norm`, so the ranks meet there.
#include <ATen/Operators.h>

#include "compute/kernels/interceptor.h"
#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;

at::Tensor batch_norm_kernel(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                             OptionalTensor bias, OptionalTensor mean, OptionalTensor variance, bool training,
                             double momentum, double eps, bool cudnn) {
  if (Interceptor* fit = Interceptor::current(); training && fit != nullptr) {
    const at::Tensor none;
    const BatchNormState state{weight.value_or(none), bias.value_or(none), mean.value_or(none),
                               variance.value_or(none)};
    if (auto output = fit->batch_norm(input, state, momentum, eps)) return *std::move(output);
  }
  return at::_ops::batch_norm::redispatch(keys_after(above_autograd, keys), input, weight, bias, mean,
                                          variance, training, momentum, eps, cudnn);
}

/// It is a batch norm of each sample by itself, which must not reach the other ranks.
at::Tensor instance_norm_kernel(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                                OptionalTensor bias, OptionalTensor mean, OptionalTensor variance,
                                bool of_input, double momentum, double eps, bool cudnn) {
  const auto call = [&] {
    return at::_ops::instance_norm::redispatch(keys_after(above_autograd, keys), input, weight, bias, mean,
                                               variance, of_input, momentum, eps, cudnn);
  };
  Interceptor* fit = Interceptor::current();
  return fit != nullptr ? fit->alone(call) : call();
}

/// For a single sample, LibTorch's kernel on the CPU can take a channels-last tensor for a contiguous one,
/// and then gives wrong gradients. An instance norm always has a single "sample".
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm_backward_kernel(
    c10::DispatchKeySet keys, const at::Tensor& gradient, const at::Tensor& input, OptionalTensor weight,
    OptionalTensor mean, OptionalTensor variance, OptionalTensor saved_mean, OptionalTensor saved_scale,
    bool training, double eps, std::array<bool, 3> wanted) {
  const auto plain = [&](const at::Tensor& tensor) {
    return input.is_cpu() && input.size(0) == 1 ? tensor.contiguous() : tensor;
  };
  return at::_ops::native_batch_norm_backward::redispatch(keys_after(above_autograd, keys), plain(gradient),
                                                          plain(input), weight, mean, variance, saved_mean,
                                                          saved_scale, training, eps, wanted);
}

}  // namespace

void route_batch_norm(torch::Library& library) {
  library.impl("batch_norm", TORCH_FN(batch_norm_kernel));
  library.impl("instance_norm", TORCH_FN(instance_norm_kernel));
  library.impl("native_batch_norm_backward", TORCH_FN(batch_norm_backward_kernel));
}

}  // namespace fulmen::detail
