#include "distributed/parallel/shard_buckets.h"

#include <torch/types.h>

#include "distributed/comm/sharded_tensor.h"

namespace fulmen::detail {

std::vector<ShardBucket> plan_shard_buckets(const std::vector<at::Tensor>& tensors, int ranks) {
  std::int64_t all_bytes = 0;
  for (const at::Tensor& tensor : tensors) all_bytes += tensor.numel() * tensor.element_size();
  const std::int64_t most_bytes = std::max(shard_bucket_bytes, all_bytes / 32);
  std::vector<ShardBucket> buckets;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const at::Tensor& tensor = tensors[index];
    const std::int64_t most = std::max<std::int64_t>(most_bytes / tensor.element_size() / ranks, 1);
    const std::int64_t columns = shard_length(tensor.numel(), ranks);
    for (std::int64_t column = 0; column < columns;) {
      if (buckets.empty() || buckets.back().width == most ||
          buckets.back().options.dtype() != tensor.dtype() ||
          buckets.back().options.device() != tensor.device()) {
        buckets.push_back({.options = at::dtype(tensor.dtype()).device(tensor.device())});
      }
      ShardBucket& bucket = buckets.back();
      const std::int64_t width = std::min(columns - column, most - bucket.width);
      bucket.segments.push_back({.tensor = index, .column = column, .place = bucket.width, .width = width});
      bucket.width += width;
      column += width;
    }
  }
  return buckets;
}

void for_each_block(const Segment& segment, const at::Tensor& flat, const at::Tensor& rows,
                    const std::function<void(const at::Tensor&, at::Tensor)>& visit) {
  const std::int64_t length = shard_length(flat.numel(), static_cast<int>(rows.size(0)));
  const std::int64_t full = flat.numel() / length;
  visit(flat.as_strided({full, segment.width}, {length, 1}, flat.storage_offset() + segment.column),
        rows.as_strided({full, segment.width}, {rows.size(1), 1}, rows.storage_offset() + segment.place));
  if (full * length == flat.numel()) return;
  const auto [in_tensor, in_bucket] = own_block(segment, flat.slice(0, full * length), rows[full]);
  visit(in_tensor, in_bucket);
}

std::pair<at::Tensor, at::Tensor> own_block(const Segment& segment, const at::Tensor& shard,
                                            const at::Tensor& row) {
  at::Tensor in_shard = shard.slice(0, segment.column, segment.column + segment.width);
  return {in_shard, row.narrow(0, segment.place, in_shard.numel())};
}

at::Tensor BucketMemory::rows(const ShardBucket& bucket, std::size_t number) {
  at::Tensor& memory = memory_.at(number % slots);
  const std::int64_t size = ranks_ * bucket.width;
  if (!memory.defined() || memory.numel() < size || memory.dtype() != bucket.options.dtype() ||
      memory.device() != bucket.options.device()) {
    memory = torch::zeros({size}, bucket.options);
  }
  return memory.narrow(0, 0, size).view({ranks_, bucket.width});
}

}  // namespace fulmen::detail
