#pragma once

#include <fulmen/c/model.h>

namespace fulmen::detail {

/// The mean and the deviation of each column of a tensor, or of each channel in its second dimension.
struct Scale {
  /// Both are float64. They are undefined for a tensor that stays as it is.
  at::Tensor mean, deviation;
  FULMEN_FIELDS(mean, deviation)

  at::Tensor standardized(const at::Tensor& values) const;
  /// Turns a model's output into the units of the target that this was measured on.
  at::Tensor restored(const at::Tensor& output) const;
};

/// Adds up batches. A NaN counts for nothing, and a constant gets the deviation 1.
class ScaleMeter {
 public:
  void add(const at::Tensor& batch);
  Scale scale() const;

 private:
  /// The sums are of the distances from `origin_`, which keeps them exact where the mean is large.
  at::Tensor origin_, count_, sum_, squares_;
};

/// `model.standardize`.
struct Standardization {
  std::vector<Scale> inputs, targets;
  FULMEN_FIELDS(inputs, targets)

  /// Measures those of the `training` data that are marked.
  static Standardization of(const Loader<c::Batch>& training, const std::vector<bool>& inputs, bool targets);
};

/// Each tensor by the scale in its place, if there is one.
std::vector<at::Tensor> standardized(std::vector<at::Tensor> tensors, const std::vector<Scale>& scales);
std::vector<at::Tensor> restored(std::vector<at::Tensor> outputs, const std::vector<Scale>& scales);

}  // namespace fulmen::detail
