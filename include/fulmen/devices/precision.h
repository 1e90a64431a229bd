#pragma once

#include <cstdint>

namespace fulmen {

enum class Precision : std::uint8_t {
  /// Leaves the model and its batches as they are.
  fp32,
  /// These two convert the model, which stays so, and the floating-point tensors of each batch.
  fp64,
  bf16_true,
  /// Steps run under autocast.
  bf16_mixed,
  /// The same, with a gradient scaler. A step whose gradients overflow is skipped on every rank.
  fp16_mixed,
};

}  // namespace fulmen
