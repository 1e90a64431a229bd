#pragma once

#include <torch/optim/optimizer.h>

#include <fulmen/core/value.h>

// The state of optimizers that users wrote: what they register as a Stateful, and what their `save` writes.
namespace fulmen::detail {

/// Nothing for LibTorch's own classes. `covered` tells whether `optimizer.state()` is saved by other means.
Value save_custom_state(const torch::optim::Optimizer& optimizer, bool covered);
void load_custom_state(torch::optim::Optimizer& optimizer, const Value& saved);

}  // namespace fulmen::detail
