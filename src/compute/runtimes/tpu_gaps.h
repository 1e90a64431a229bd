#pragma once

namespace fulmen::detail {

/// Adds what TorchTPU's kernels leave out, from LibTorch's own operators. Call it once TorchTPU is loaded.
void fill_tpu_gaps();

}  // namespace fulmen::detail
