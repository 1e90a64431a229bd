#include "compute/runtimes/tpu_gaps.h"

#include <ATen/ATen.h>
#include <ATen/Operators.h>

#include "base/core/dispatch.h"

namespace fulmen::detail {
namespace {

using OptionalTensor = const std::optional<at::Tensor>&;
using Normalized = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

template <class Op>
using OnTpu = Detour<Op, c10::DispatchKey::PrivateUse1>;

/// Without this, a weight cannot move to the TPU and stay the tensor that optimizers and tied layers hold.
bool can_replace_data(const at::Tensor& tensor, const at::Tensor& data) {
  return tensor.layout() == at::kStrided && data.layout() == at::kStrided;
}

/// Returns the batch's own mean and variance.
std::tuple<at::Tensor, at::Tensor> update_statistics(c10::DispatchKeySet /*keys*/, const at::Tensor& input,
                                                     OptionalTensor running_mean,
                                                     OptionalTensor running_variance, double momentum) {
  const at::NoGradGuard no_grad;
  std::vector<std::int64_t> all_but_channels = {0};
  for (std::int64_t dimension = 2; dimension < input.dim(); ++dimension)
    all_but_channels.push_back(dimension);
  const at::Tensor wide = input.to(at::promote_types(input.scalar_type(), at::kFloat));
  const auto [variance, mean] = at::var_mean(wide, all_but_channels, /*unbiased=*/false);
  const auto update = [&](OptionalTensor running, const at::Tensor& latest) {
    // As in LibTorch's kernel, autograd does not hear of this.
    if (running && running->defined())
      running->variable_data().copy_(running->to(latest.scalar_type()).lerp(latest, momentum));
  };
  const auto values = static_cast<double>(input.numel()) / static_cast<double>(input.size(1));
  update(running_mean, mean);
  update(running_variance, variance * (values / (values - 1)));
  return {mean, variance};
}

/// TorchTPU's leaves the running statistics as they are, so a model would validate with their first values.
Normalized tracking_batch_norm(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                               OptionalTensor bias, OptionalTensor mean, OptionalTensor variance,
                               bool training, double momentum, double eps) {
  using Original = OnTpu<at::_ops::native_batch_norm>;
  if (!training) return Original::go_on(keys, input, weight, bias, mean, variance, training, momentum, eps);
  Normalized results = Original::go_on(keys, input, weight, bias, {}, {}, training, momentum, eps);
  if (input.numel() > 0) update_statistics(keys, input, mean, variance, momentum);
  return results;
}

Normalized declared_batch_norm(c10::DispatchKeySet keys, const at::Tensor& input, OptionalTensor weight,
                               OptionalTensor bias, at::Tensor& mean, at::Tensor& variance, bool training,
                               double momentum, double eps) {
  return tracking_batch_norm(keys, input, weight, bias, mean, variance, training, momentum, eps);
}

/// TorchTPU's copies take their source's gradient along, and write it over that of the target.
at::Tensor values_of(const at::Tensor& source) {
  return source.unsafeGetTensorImpl()->autograd_meta() != nullptr ? source.variable_data() : source;
}

at::Tensor& copy_values(c10::DispatchKeySet keys, at::Tensor& target, const at::Tensor& source,
                        bool is_async) {
  return OnTpu<at::_ops::copy_>::go_on(keys, target, values_of(source), is_async);
}

void copy_values_of_each(c10::DispatchKeySet keys, at::TensorList targets, at::TensorList sources,
                         bool is_async) {
  std::vector<at::Tensor> values;
  std::ranges::transform(sources, std::back_inserter(values), values_of);
  OnTpu<at::_ops::_foreach_copy_>::go_on(keys, targets, values, is_async);
}

at::Tensor convert_values(c10::DispatchKeySet keys, const at::Tensor& source,
                          std::optional<at::ScalarType> type, std::optional<at::Layout> layout,
                          std::optional<at::Device> device, std::optional<bool> is_pinned, bool is_async,
                          std::optional<at::MemoryFormat> format) {
  return OnTpu<at::_ops::_to_copy>::go_on(keys, values_of(source), type, layout, device, is_pinned, is_async,
                                          format);
}

}  // namespace

void fill_tpu_gaps() {
  for (const c10::DispatchKey key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    add_kernel({"aten::_has_compatible_shallow_copy_type", ""}, key,
               torch::CppFunction(TORCH_FN(can_replace_data)));
  }
  OnTpu<at::_ops::copy_>::install<copy_values>();
  OnTpu<at::_ops::_foreach_copy_>::install<copy_values_of_each>();
  OnTpu<at::_ops::_to_copy>::install<convert_values>();
  OnTpu<at::_ops::batch_norm_update_stats>::install<update_statistics>();
  OnTpu<at::_ops::native_batch_norm>::install<tracking_batch_norm>();
  OnTpu<at::_ops::_native_batch_norm_legit>::install<declared_batch_norm>();
}

}  // namespace fulmen::detail
