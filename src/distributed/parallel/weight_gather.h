#pragma once

#include "distributed/parallel/shard_buckets.h"

namespace fulmen::detail {

/// Gives every rank the other ranks' shards of the `parameters`. An exchange must come before it.
void gather_weights(Group& group, const std::vector<at::Tensor>& parameters, BucketMemory& memory);

}  // namespace fulmen::detail
