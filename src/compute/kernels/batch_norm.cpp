// LibTorch's layers, exported models and TorchScript all call `batch_norm`, so the ranks meet there.
#include <ATen/Operators.h>

#include "base/core/scope.h"
#include "compute/kernels/routes.h"
#include "distributed/parallel/batch_norm_of_ranks.h"

namespace fulmen::detail {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;
using BatchNormDetour = Detour<at::_ops::batch_norm, above_autograd>;
using BatchNormBackwardDetour = Detour<at::_ops::native_batch_norm_backward, above_autograd>;
using InstanceNormDetour = Detour<at::_ops::instance_norm, above_autograd>;

at::Tensor batch_norm_kernel(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                             OptionalTensor bias, OptionalTensor mean, OptionalTensor variance, bool training,
                             double momentum, double eps, bool cudnn) {
  if (training && syncs_batch_norm()) {
    const at::Tensor none;
    const BatchNormState state{weight.value_or(none), bias.value_or(none), mean.value_or(none),
                               variance.value_or(none)};
    if (auto output = batch_norm_of_ranks(input, state, momentum, eps)) return *std::move(output);
  }
  return BatchNormDetour::go_on(keys, input, weight, bias, mean, variance, training, momentum, eps, cudnn);
}

/// It is a batch norm of each sample by itself, which must not reach the other ranks.
at::Tensor instance_norm_kernel(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                                OptionalTensor bias, OptionalTensor mean, OptionalTensor variance,
                                bool of_input, double momentum, double eps, bool cudnn) {
  const auto leave = set_for_scope(running_step, nullptr);
  return InstanceNormDetour::go_on(keys, input, weight, bias, mean, variance, of_input, momentum, eps, cudnn);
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
  return BatchNormBackwardDetour::go_on(keys, plain(gradient), plain(input), weight, mean, variance,
                                        saved_mean, saved_scale, training, eps, wanted);
}

}  // namespace

void route_batch_norm() {
  BatchNormDetour::install<batch_norm_kernel>();
  InstanceNormDetour::install<instance_norm_kernel>();
  BatchNormBackwardDetour::install<batch_norm_backward_kernel>();
}

}  // namespace fulmen::detail
