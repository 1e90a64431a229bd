#pragma once

#include <fulmen/c/model.h>

namespace fulmen::detail {

/// The mean and the deviation of each column of a tensor, or of each channel in its second dimension.
struct Scale {
  /// Both are measured in float64, and results have their type. They are undefined for a tensor that stays as
  /// it is.
  at::Tensor mean, deviation;
  /// Whether a tensor has these channels once for each step of a window.
  bool repeats = false;
  FULMEN_FIELDS(mean, deviation, repeats)

  at::Tensor standardized(const at::Tensor& values) const;
  /// Turns a model's output into the units of the target that this was measured on.
  at::Tensor restored(const at::Tensor& output) const;
};

/// Adds up batches. A NaN counts for nothing, and a constant gets the deviation 1.
struct ScaleMeter {
  void add(const at::Tensor& batch);
  void add(const ScaleMeter& other);
  Scale scale() const;
  std::int64_t constant_channels() const;

  /// The sums are of the distances from `origin`, which keeps them exact where the mean is large.
  at::Tensor origin, count, sum, squares;
  FULMEN_FIELDS(origin, count, sum, squares)
};

/// `model.standardize`.
struct Standardization {
  std::vector<Scale> inputs, targets;
  FULMEN_FIELDS(inputs, targets)
};

/// Measures those of a batch's tensors that are marked.
struct StandardizationMeter {
  void add(const c::Batch& batch, const std::vector<bool>& scales_input, bool scales_targets);
  void add(const StandardizationMeter& other);
  Standardization result() const;

  std::vector<ScaleMeter> inputs, targets;
  FULMEN_FIELDS(inputs, targets)
};

/// Each tensor by the scale in its place, if there is one.
std::vector<at::Tensor> standardized(std::vector<at::Tensor> tensors, const std::vector<Scale>& scales);
std::vector<at::Tensor> restored(std::vector<at::Tensor> outputs, const std::vector<Scale>& scales);

}  // namespace fulmen::detail
