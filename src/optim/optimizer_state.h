#pragma once

#include <vector>

#include <fulmen/core/value.h>
#include <fulmen/optim/optimizers.h>

namespace fulmen::detail {

/// The parameters of all groups, in order.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

/// The optimizer's `state_dict()` as PyTorch has it: by position, sharing the live tensors.
Value save_optimizer(const ScheduledOptimizer& entry);
void load_optimizer(torch::optim::Optimizer& optimizer, const Value& saved);

}  // namespace fulmen::detail
