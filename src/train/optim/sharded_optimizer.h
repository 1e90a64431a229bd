#pragma once

#include <fulmen/distributed/job.h>

#include "distributed/parallel/parallelism.h"

namespace fulmen::detail {

/// Each rank has a shard of each gradient and of its state, and steps that shard of the parameter.
std::unique_ptr<Parallelism> make_sharded_optimizer(Group& group);

/// Throws unless the optimizer can be stepped in shards, if `shard` asks for that.
void expect_shardable(const torch::optim::Optimizer& optimizer, Shard shard);

/// `Context::unsharded`.
at::Tensor unsharded(Group& group, const at::Tensor& tensor);

/// A gradient of this rank's own, such that the mean over the ranks is the sharded `gradient`.
at::Tensor as_own_gradient(const at::Tensor& gradient, const Group& group);

}  // namespace fulmen::detail
