#include "compute/devices/numerics.h"

#include <algorithm>
#include <map>

#include <ATen/autocast_mode.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "compute/runtimes/torch_tpu.h"
#include "distributed/comm/sharded_tensor.h"

namespace fulmen::detail {

std::optional<at::ScalarType> storage_type(Precision precision) {
  if (precision == Precision::fp64) return at::kDouble;
  if (precision == Precision::bf16_true) return at::kBFloat16;
  return std::nullopt;
}

at::Tensor varying_number(double number, const at::TensorOptions& options) {
  const at::Tensor on_host =
      at::scalar_tensor(number, options.dtype() == at::kDouble ? at::kDouble : at::kFloat);
  return torch_tpu::has(options.device()) ? on_host.to(options.device()) : on_host;
}

void scale_gradients(const std::vector<at::Tensor>& parameters, double factor) {
  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    if (parameter.grad().defined()) gradients.push_back(local_shard(parameter.grad()));
  }
  if (gradients.empty()) return;
  const at::Tensor operand = varying_number(factor, gradients.front().options());
  operand.is_cpu() ? at::_foreach_mul_(gradients, factor) : at::_foreach_mul_(gradients, operand);
}

Autocast::Autocast(Precision precision, at::DeviceType device, bool enabled) : device_(device) {
  if (precision != Precision::bf16_mixed && precision != Precision::fp16_mixed) return;
  previous_ = {at::autocast::is_autocast_enabled(device), at::autocast::get_autocast_dtype(device)};
  at::autocast::set_autocast_enabled(device, enabled);
  at::autocast::set_autocast_dtype(device, precision == Precision::bf16_mixed ? at::kBFloat16 : at::kHalf);
}

Autocast::~Autocast() {
  if (!previous_) return;
  at::autocast::clear_cache();  // It holds converted weights, which the next optimizer step outdates.
  at::autocast::set_autocast_enabled(device_, previous_->first);
  at::autocast::set_autocast_dtype(device_, previous_->second);
}

void GradScaler::scaled(const std::vector<at::Tensor>& parameters,
                        const std::function<void(double)>& backward) const {
  scale_gradients(parameters, scale);
  backward(scale);
  scale_gradients(parameters, 1 / scale);
}

bool GradScaler::usable(const std::vector<at::Tensor>& gradients) {
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const at::Tensor& gradient : gradients) by_type[gradient.scalar_type()].push_back(gradient);
  const torch::NoGradGuard no_grad;
  return std::ranges::all_of(by_type, [](const auto& alike) {
    const auto options = at::TensorOptions(alike.second.front().device()).dtype(at::kFloat);
    at::Tensor found = torch::zeros({1}, options);
    at::_amp_foreach_non_finite_check_and_unscale_(alike.second, found, torch::ones({1}, options));
    return found.item<float>() == 0;
  });
}

bool GradScaler::back_off() {
  if (scale <= 1) return false;
  scale *= backoff_factor;
  _growth_tracker = 0;
  return true;
}

void GradScaler::update() {
  const std::optional<bool> finite = std::exchange(step_was_finite_, std::nullopt);
  if (!finite) return;
  if (*finite && ++_growth_tracker < growth_interval) return;
  const double next = scale * (*finite ? growth_factor : backoff_factor);
  if (std::isfinite(static_cast<float>(next))) scale = next;
  _growth_tracker = 0;
}

}  // namespace fulmen::detail
