#pragma once

namespace fulmen::detail {

/// Mends where TorchTPU's kernels differ from LibTorch's without a word, or are missing. Call it once
/// TorchTPU is loaded.
void fill_tpu_gaps();

}  // namespace fulmen::detail
