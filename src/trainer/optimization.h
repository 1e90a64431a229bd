#pragma once

#include <functional>

#include "trainer/run.h"

// Backward, clipping and the optimizer's step, for automatic and manual optimization alike.
namespace fulmen::detail {

/// Throws unless `loss` is a scalar that has a graph. `origin` starts the message.
void expect_loss(const at::Tensor& loss, const char* origin);

/// Runs backward on `loss` times `factor`, between its hooks. An undefined loss adds nothing.
void backward(Run& run, const at::Tensor& loss, double factor, const BackwardOptions& options);

/// Averages the gradients across ranks, while `compute` is still adding to them.
void average_gradients(Run& run, const std::function<void()>& compute);

/// Undoes the gradient scaler's factor, once in a step. Returns whether the gradients are usable.
bool unscale_gradients(Run& run, torch::optim::Optimizer& optimizer);

void clip_gradients(Run& run, torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm);

/// `closure` returns this rank's loss; the optimizer gets that of all ranks.
void step_optimizer(Run& run, torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure);

}  // namespace fulmen::detail
