#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/fields.h>
#include <fulmen/devices/precision.h>

namespace fulmen::detail {

/// The type to which a "true" precision converts floating-point tensors.
std::optional<at::ScalarType> storage_type(Precision precision);

/// A number that changes from step to step, as an operand beside a tensor with those `options`. TorchTPU
/// makes one input of a step's equal numbers, so it would compile anew whenever this one equals another by
/// chance.
at::Tensor varying_number(double number, const at::TensorOptions& options);

void scale_gradients(const std::vector<at::Tensor>& parameters, double factor);

/// Turns autocast on or off for a scope, if the precision is a mixed one.
class Autocast {
 public:
  Autocast(Precision precision, at::DeviceType device, bool enabled);
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  at::DeviceType device_;
  std::optional<std::pair<bool, at::ScalarType>> previous_;
};

/// Keeps float16 gradients in range, by the rule and with the saved form of PyTorch's `GradScaler`.
class GradScaler {
 public:
  /// Runs `backward` with the factor for its loss. Before and after it, the gradients are the true ones.
  void scaled(const std::vector<at::Tensor>& parameters, const std::function<void(double)>& backward) const;
  /// Whether the gradients, which are dense, are finite. It waits for the device.
  static bool usable(const std::vector<at::Tensor>& gradients);
  /// An optimizer has taken its step, or skipped it.
  void stepped(bool taken) { step_was_finite_ = step_was_finite_.value_or(true) && taken; }
  /// Lowers the scale at once, for a pass that can be run again. Returns false if that can help no more.
  bool back_off();
  /// Ends a training step.
  void update();

  double scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
  std::int64_t _growth_tracker = 0;  // NOLINT(*-identifier*): PyTorch's name
  FULMEN_FIELDS(scale, growth_factor, backoff_factor, growth_interval, _growth_tracker)

 private:
  std::optional<bool> step_was_finite_;
};

}  // namespace fulmen::detail
