#pragma once

#include <array>
#include <functional>
#include <map>

#include "distributed/comm/group.h"

// The buckets of sharded training. Lay each tensor out as a matrix with one row for each rank, which is that
// rank's shard, and put the matrices side by side. A bucket is a range of the columns. So a large tensor
// goes in several buckets.
namespace fulmen::detail {

/// The ranks meet for each bucket, so those of a model of over 32 times this size are larger.
inline constexpr std::int64_t shard_bucket_bytes = 8 << 20;

/// The columns that a bucket has of one tensor.
struct Segment {
  std::size_t tensor = 0;
  /// Where they start in the tensor's matrix, and in the bucket.
  std::int64_t column = 0;
  std::int64_t place = 0;
  std::int64_t width = 0;
};

struct ShardBucket {
  at::TensorOptions options;
  std::int64_t width = 0;
  std::vector<Segment> segments = {};
};

std::vector<ShardBucket> plan_shard_buckets(const std::vector<at::Tensor>& tensors, int ranks);

/// Calls `visit` with views of the same elements in the `flat` tensor and in the bucket's `rows`. It leaves
/// out the padding of the last shards.
void for_each_block(const Segment& segment, const at::Tensor& flat, const at::Tensor& rows,
                    const std::function<void(const at::Tensor& in_tensor, at::Tensor in_bucket)>& visit);

/// The same for one rank's `shard` and its `row`.
std::pair<at::Tensor, at::Tensor> own_block(const Segment& segment, const at::Tensor& shard,
                                            const at::Tensor& row);

/// The memory of the buckets that are on their way.
class BucketMemory {
 public:
  /// One is filled while the other travels.
  static constexpr std::size_t slots = 2;

  explicit BucketMemory(int ranks) : ranks_(ranks) {}

  /// The rows of the bucket with that `number`. They are in use until the bucket `slots` later asks.
  at::Tensor rows(const ShardBucket& bucket, std::size_t number);

 private:
  int ranks_;
  std::array<at::Tensor, slots> memory_;
};

}  // namespace fulmen::detail
