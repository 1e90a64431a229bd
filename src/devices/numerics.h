#pragma once

#include <map>
#include <optional>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/fields.h>
#include <fulmen/devices/precision.h>

namespace fulmen::detail {

/// The type to which a "true" precision converts floating-point tensors.
std::optional<at::ScalarType> storage_type(Precision precision);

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
  /// Divides the scale out of the gradients, once in a step for each `owner`. Returns whether they are
  /// finite.
  bool unscale(const void* owner, const std::vector<at::Tensor>& parameters);
  /// `owner` has taken its step, or skipped it.
  void stepped(const void* owner);
  /// Ends a training step.
  void update();

  double scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;
  std::int64_t _growth_tracker = 0;  // NOLINT(*-identifier*): PyTorch's name
  FULMEN_FIELDS(scale, growth_factor, backoff_factor, growth_interval, _growth_tracker)

 private:
  std::map<const void*, bool> finite_;
  std::optional<bool> step_was_finite_;
};

}  // namespace fulmen::detail
