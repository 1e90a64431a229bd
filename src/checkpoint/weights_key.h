#pragma once

#include <string>
#include <vector>

#include <fulmen/core/value.h>

namespace fulmen::detail {

struct FoundWeights {
  /// Points into the file's contents.
  const Value* weights;
  /// The entries with tensors that were taken for training state on the strength of their names.
  std::vector<std::string> passed_over = {};
};

/// What lies under a usual key such as "model", if the rest is training state; or else all the contents.
FoundWeights find_weights(const Value& contents);

}  // namespace fulmen::detail
