#pragma once

#include <cstdint>

namespace fulmen {

enum class Precision : std::uint8_t {
  /// Leaves the model and its batches as they are.
  fp32,
  /// Converts the model, which stays so, and the floating-point tensors of each batch to float64.
  fp64,
  /// The same, to bfloat16.
  bf16_true,
  /// Steps run under autocast, in bfloat16.
  bf16_mixed,
  /// The same in float16, with a gradient scaler. A step whose gradients overflow is skipped on every rank.
  fp16_mixed,
};

}  // namespace fulmen
