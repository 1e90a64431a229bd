#pragma once

#include <map>

#include <fulmen/core/value.h>

#include "base/formats/torch_file.h"
#include "distributed/comm/group.h"

namespace fulmen::detail {

/// The sharded tensors within a value, which rank 0 can fetch whole, one at a time.
class ShardedTensors {
 public:
  /// They must come in the same order on every rank.
  ShardedTensors(Group& group, Value value);

  bool empty() const { return tensors_.empty(); }

  /// Collective. Rank 0 runs `work` while the others give their shards. It gets `value` with an empty
  /// stand-in for each sharded tensor, and a way to fetch the whole for a stand-in. Returns what `work` has
  /// thrown.
  std::exception_ptr gather_on_demand(
      Value value, const std::function<void(const Value&, const FetchTensor&)>& work) const;

 private:
  /// Rank 0 names a tensor by its index, or the end by -1. Returns that on all ranks.
  std::int64_t agree_on_index(std::int64_t index) const;

  Group& group_;
  std::vector<at::Tensor> tensors_;
};

/// Keeps chosen tensors of a value on rank 0, while the rest of it goes to all ranks.
class RankZeroTensors {
 public:
  /// On rank 0, before: takes out what `choose` visits.
  void take(Value& value, ChooseTensors choose);
  /// On every rank, afterwards: puts unscattered tensors in their place.
  void put_back(Value& value, ChooseTensors choose);

 private:
  std::vector<at::Tensor> wholes_;
};

}  // namespace fulmen::detail
