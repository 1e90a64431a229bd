#pragma once

#include "compute/exported/program.h"

namespace fulmen::detail {

/// One of the terms that an output adds up.
struct LossTerm {
  /// What decides how many values it is a mean of: a shape alone, or the values of labels or of a mask. Any
  /// other term, such as a root or a ratio of norms, has no count.
  enum class Kind : std::uint8_t { mean_by_shape, mean_by_labels, other };

  /// Among the model's own outputs.
  std::size_t output = 0;
  Kind kind = Kind::other;
  /// What it is a mean of, once the program has run.
  at::Tensor count = {};
};

/// Follows each output back to the means in it: PyTorch's losses, `mean()`, and a sum that is
/// divided by a count. The graph gets one more output for each, which is its count.
std::vector<LossTerm> add_loss_counts(ExportedProgram& program);

}  // namespace fulmen::detail
