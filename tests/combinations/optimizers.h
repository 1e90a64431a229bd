#pragma once

#include "combinations/choices.h"
#include "support/subjects.h"

namespace fulmen::testing {

/// Small enough to clip most steps.
constexpr double clip_limit = 0.02;

inline ClipAlgorithm clip_algorithm(const OptimizerChoices& optimizer) {
  return optimizer.clipping == "value" ? ClipAlgorithm::value : ClipAlgorithm::norm;
}

ScheduledOptimizer make_optimizer(const Choices& choices, const std::vector<torch::Tensor>& parameters,
                                  const Context& ctx);

}  // namespace fulmen::testing
