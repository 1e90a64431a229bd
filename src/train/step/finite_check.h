#pragma once

#include <fulmen/trainer/options.h>

#include "base/core/checkpoint.h"
#include "train/progress.h"

namespace fulmen::detail {

/// Finds losses and weights that are NaN or infinite. A loss on the CPU is read at once. Those on a device
/// are read many at a time, so that no step waits for one.
class FiniteCheck {
 public:
  FiniteCheck(const TrainerOptions& options, const Progress& progress)
      : options_(options), progress_(progress) {}

  /// Notes which of the `weights` are not finite by design, such as a mask. Throws if a trained one has a
  /// NaN.
  void begin(const StateDict& weights);
  /// What is wrong with the loss of the present batch, if that shows now. Throws if it shows of an earlier
  /// one.
  std::optional<std::string> fault_of(const at::Tensor& loss);
  /// Throws unless every loss so far, and all the `weights`, are finite. It waits for the device.
  void expect_finite(const StateDict& weights);

 private:
  struct Loss {
    at::Tensor value;
    std::int64_t step, batch, epoch;
    std::string fault(double read) const;
  };

  bool is_fault(double loss);
  void read_losses();

  const TrainerOptions& options_;
  const Progress& progress_;
  /// Empty before `begin`, and if the check is off.
  std::optional<NameSet> exempt_;
  std::vector<Loss> unread_;
  int faults_in_a_row_ = 0;
};

}  // namespace fulmen::detail
