#pragma once

#include <vector>

#include <fulmen/trainer/options.h>

#include "graph/backward_plan.h"

// What is done to one rank's gradients, whoever else has some.
namespace fulmen::detail {

/// Throws unless `loss` is a scalar that has a graph. `origin` starts the message.
void expect_loss(const at::Tensor& loss, const char* origin);

/// Adds the gradients of `loss` times `factor`. With the factor 0, it adds nothing even if the loss is NaN.
/// `plan` may be null.
void add_gradients(const at::Tensor& loss, double factor, bool retain_graph, BackwardPlan* plan);

void clip_gradients(const std::vector<at::Tensor>& parameters, double limit, ClipAlgorithm algorithm);

}  // namespace fulmen::detail
