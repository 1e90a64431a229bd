#pragma once

#include "train/optim/optimizer.h"
#include "train/optim/parameters.h"

// The state of LibTorch's optimizers, tensor by tensor.
namespace fulmen::detail {

/// Whether `saved` has as many parameters in each group.
bool has_same_groups(const torch::optim::Optimizer& optimizer, const Value& saved);
/// Throws unless it has, and is from the same class.
void expect_same_shape(const torch::optim::Optimizer& optimizer, const Value& saved);

/// Converts the state of these parameters. Returns false if the optimizer's state does not have their shapes.
bool convert_state_of(torch::optim::Optimizer& optimizer, const std::vector<at::Tensor>& parameters,
                      const ConvertState& convert);
/// Converts all the state of an optimizer that `is_element_wise`.
void convert_state(torch::optim::Optimizer& optimizer, const ConvertState& convert);

/// Replaces each tensor of the parameter's state by `convert` of it.
void reshape_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter,
                   const std::function<at::Tensor(const at::Tensor&)>& convert);

}  // namespace fulmen::detail
