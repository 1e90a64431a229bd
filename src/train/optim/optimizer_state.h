#pragma once

#include <functional>
#include <vector>

#include <fulmen/core/value.h>
#include <fulmen/optim/optimizers.h>

#include "train/optim/parameters.h"

namespace fulmen::detail {

/// Just the options of its groups, as in `save_optimizer`.
Value save_param_groups(const ScheduledOptimizer& entry);
/// The optimizer's `state_dict()` as PyTorch has it: by position, sharing the live tensors.
Value save_optimizer(const ScheduledOptimizer& entry);

/// Whether `saved` has as many parameters in each group.
bool has_same_groups(const torch::optim::Optimizer& optimizer, const Value& saved);

/// Makes of one tensor of a parameter's state another.
using ConvertState = std::function<at::Tensor(const at::Tensor& state, const at::Tensor& parameter)>;

/// `place` gets each saved tensor that has its parameter's shape.
void load_optimizer(torch::optim::Optimizer& optimizer, const Value& saved, const ConvertState& place);

/// Converts the state of these parameters. Returns false if the optimizer's state does not have their shapes.
bool convert_state_of(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters,
                      const ConvertState& convert);
/// Converts all the state of an optimizer that `is_element_wise`.
void convert_state(torch::optim::Optimizer& optimizer, const ConvertState& convert);

/// Replaces each tensor of the parameter's state by `convert` of it.
void reshape_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                   const std::function<at::Tensor(const at::Tensor&)>& convert);

}  // namespace fulmen::detail
