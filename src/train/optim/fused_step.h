#pragma once

#include <torch/optim/optimizer.h>

namespace fulmen::detail {

/// Steps a plain `SGD`, `Adam` or `AdamW` with ATen's fused kernels, keeping its state where LibTorch does.
/// Returns false, having done nothing, for any other optimizer or for tensors that the kernels do not take.
bool try_fused_step(torch::optim::Optimizer& optimizer);

}  // namespace fulmen::detail
