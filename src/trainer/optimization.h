#pragma once

#include <functional>

#include "trainer/run.h"

// Backward, clipping and the optimizer's step, for automatic and manual optimization alike.
namespace fulmen::detail {

/// Throws unless `loss` is a scalar that has a graph. `origin` starts the message.
void expect_loss(const at::Tensor& loss, const char* origin);

/// Runs backward on `loss` times `factor`, and averages the gradients across ranks if `options` say so. A
/// loss that is undefined or has the factor 0 adds nothing. Returns `weight`, added up over the ranks if they
/// met.
double backward(Run& run, const at::Tensor& loss, double factor, const BackwardOptions& options,
                double weight);

void clip_gradients(Run& run, torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm);

/// Whether the optimizer may want the loss, or the batch run again.
bool uses_closure(const torch::optim::Optimizer& optimizer);

/// Calls the two optimizer hooks, and steps between them unless the gradients have overflowed. `recompute`
/// gives the gradients anew, and `loss` the loss of all ranks that goes with the present ones.
void step_optimizer(Run& run, torch::optim::Optimizer& optimizer, const std::function<void()>& recompute,
                    const std::function<at::Tensor()>& loss);

/// A number that changes whenever a trained tensor does.
std::int64_t weights_version(const Run& run);

/// Warns of a tensor that has got a gradient in this batch, has outlived it, and is in no optimizer.
void report_strays(Run& run);

}  // namespace fulmen::detail
