#pragma once

#include <torch/nn/module.h>

#include "base/core/snapshot.h"

namespace fulmen::detail {

/// A fit as it has ended, for `Trainer::save_checkpoint`. It shares its tensors with their owners.
struct FinalState {
  /// It lacks the `state_dict`, which the model has, and what `on_save_checkpoint` adds.
  Value checkpoint;
  /// Why it lacks what a resume needs, if it does.
  std::string fault;
  /// Whether `ResumePoint::apply_to` has failed on it.
  bool lost_resume_point = false;
  FULMEN_FIELDS(checkpoint, fault, lost_resume_point)

  /// Some values of each weight and of each registered tensor, which show whether they have changed since.
  Value sample_weights(const torch::nn::Module& model) const;
  /// With the model's weights. If those have `changed`, a resume too goes on from them.
  Value completed(const torch::nn::Module& model, bool changed) const;
};

}  // namespace fulmen::detail
