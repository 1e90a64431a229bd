#pragma once

#include <optional>

#include "distributed/parallel/running_step.h"

namespace fulmen::detail {

/// Any of them may be undefined.
struct BatchNormState {
  at::Tensor weight, bias, running_mean, running_var;
};

inline bool syncs_batch_norm() {
  return running_step != nullptr && running_step->syncs_every_batch_norm;
}

/// Collective, for a thread that has a `running_step`: batch norm in training, with the statistics of all
/// ranks' samples. Gives nothing for a call that has put the samples among the channels, and so normalizes
/// each by itself.
std::optional<at::Tensor> batch_norm_of_ranks(const at::Tensor& input, const BatchNormState& state,
                                              double momentum, double eps);

}  // namespace fulmen::detail
