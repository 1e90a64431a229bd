#pragma once

#include <fulmen/checkpoint/weights.h>

#include "distributed/comm/group.h"

// The ranks start from the same weights and take the same steps. Both functions are collective.
namespace fulmen::detail {

/// Gives every rank the weights of rank 0.
void align_weights(Group& group, const torch::nn::Module& model);

/// Compares checksums, and throws on every rank with the name of a tensor that differs. Ranks with other
/// processors or other numbers of threads round differently. Where that is all, they get rank 0's values.
void expect_same_weights(Group& group, const StateDict& weights, std::int64_t step);

}  // namespace fulmen::detail
