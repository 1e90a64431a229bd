#pragma once

#include "train/loop/train_step.h"

namespace fulmen::detail {

/// A step whose loss is the caller's: `Stepper::forward` and `backward`.
///
/// The first half leaves no trace, and the second runs the model again within an ordinary step. So whatever
/// comes between the two, a checkpoint too, finds the fit between steps.
class SplitStep {
 public:
  /// Throws unless the run's optimizer can do with one gradient, and nothing else.
  static void expect_possible(const Run& run);

  /// Collective. Runs the first half.
  SplitStep(Run& run, const AnyBatch& given);

  const RankBatch& batch() const { return batch_; }
  Outputs outputs() const;
  /// A loss of 0, whose gradient is that of the caller's. Throws if `dy` does not fit the outputs.
  LossOf loss_for(const Outputs& dy) const;

 private:
  RankBatch batch_;
  Outputs outputs_;
};

}  // namespace fulmen::detail
