#pragma once

#include <vector>

#include <fulmen/trainer/options.h>

#include "compute/kernels/backward_plan.h"
#include "distributed/comm/group.h"

// What is done to gradients.
namespace fulmen::detail {

/// Throws unless `loss` is a scalar that has a graph. `origin` starts the message.
void expect_loss(const at::Tensor& loss, const char* origin);

/// Adds the gradients of `loss` times `factor`. With the factor 0, it adds nothing even if the loss is NaN.
/// `plan` may be null.
void add_gradients(const at::Tensor& loss, double factor, bool retain_graph, BackwardPlan* plan);

/// Before a backward pass without sync: turns sharded gradients into ones that it can add to.
void keep_own_gradients(const std::vector<at::Tensor>& parameters, const Group& group);

// These two are collective if the gradients are sharded.
bool gradients_are_finite(Group& group, const std::vector<at::Tensor>& parameters);
void clip_gradients(Group& group, const std::vector<at::Tensor>& parameters, double limit,
                    ClipAlgorithm algorithm);

/// Collective. For parameters that were frozen after a pass that left each rank a gradient of its own.
void average_frozen_gradients(Group& group, std::vector<at::Tensor> parameters);

}  // namespace fulmen::detail
