#include "devices/numerics.h"

#include <ATen/autocast_mode.h>
#include <torch/types.h>
#include <torch/utils.h>

namespace fulmen::detail {

std::optional<at::ScalarType> storage_type(Precision precision) {
  if (precision == Precision::fp64) return at::kDouble;
  if (precision == Precision::bf16_true) return at::kBFloat16;
  return std::nullopt;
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

bool GradScaler::unscale(const void* owner, const std::vector<at::Tensor>& parameters) {
  const auto [entry, is_new] = finite_.try_emplace(owner, true);
  std::map<at::ScalarType, std::vector<at::Tensor>> gradients;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (is_new && gradient.defined()) {
      gradients[gradient.scalar_type()].push_back(gradient.is_sparse() ? gradient._values() : gradient);
    }
  }
  const torch::NoGradGuard no_grad;
  for (const auto& [type, alike] : gradients) {
    const auto options = at::TensorOptions(alike.front().device()).dtype(at::kFloat);
    at::Tensor found = torch::zeros({1}, options);
    at::_amp_foreach_non_finite_check_and_unscale_(alike, found, torch::full({1}, 1 / scale, options));
    entry->second = entry->second && found.item<float>() == 0;
  }
  return entry->second;
}

void GradScaler::stepped(const void* owner) {
  if (const auto entry = finite_.extract(owner)) {
    step_was_finite_ = step_was_finite_.value_or(true) && entry.mapped();
  }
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
