#pragma once

#include "compute/exported/program.h"

namespace fulmen::detail {

/// One of the means that an output adds up.
struct LossTerm {
  /// Among the model's own outputs.
  std::size_t output = 0;
  /// Whether the values of labels or of a mask decide what it is a mean of, and not a shape alone.
  bool counts_labels = false;
  /// What it is a mean of, once the program has run.
  at::Tensor count = {};
};

/// Follows each output back to the means in it: PyTorch's losses, `mean()`, and a sum that is
/// divided by a count. The graph gets one more output for each, which is its count.
std::vector<LossTerm> add_loss_counts(ExportedProgram& program);

}  // namespace fulmen::detail
