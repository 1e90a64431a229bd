#pragma once

#include <string>
#include <vector>

#include <fulmen/core/value.h>

#include "train/optim/parameters.h"

// For a resume into a model that has changed.
namespace fulmen::detail {

/// For each of the optimizer's parameters, its name in the model and its shape.
std::vector<std::string> parameter_labels(const torch::optim::Optimizer& optimizer,
                                          const torch::nn::Module& model);

struct OptimizerMatch {
  /// What `load_state_dict` can load, or nothing.
  Value state;
  /// Whether the saved groups' options, and so a scheduler's state, apply.
  bool same_groups = false;
  /// What is left out, in words.
  std::string skipped;
};

/// Moves each parameter's state in `saved`, whose parameters had the `saved_labels`, to its present place.
/// `groups` are the optimizer's own, in their saved form.
OptimizerMatch match_optimizer(const torch::optim::Optimizer& optimizer, Value::List groups,
                               const std::vector<std::string>& labels, const Value& saved,
                               const std::vector<std::string>& saved_labels);

}  // namespace fulmen::detail
