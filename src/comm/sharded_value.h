#pragma once

#include <map>

#include <fulmen/core/value.h>

#include "comm/group.h"
#include "formats/torch_file.h"

namespace fulmen::detail {

/// The sharded tensors within a value, which rank 0 can fetch whole, one at a time.
class ShardedParts {
 public:
  /// They must come in the same order on every rank.
  ShardedParts(Group& group, Value value);

  bool empty() const { return parts_.empty(); }

  /// Collective. Rank 0 runs `work` while the others give their pieces. It gets `value` with an empty
  /// stand-in for each sharded tensor, and a way to fetch the whole for a stand-in. Returns what `work` has
  /// thrown.
  std::exception_ptr lend(Value value,
                          const std::function<void(const Value&, const FetchTensor&)>& work) const;

 private:
  /// Rank 0 names a part, or -1 for the end. Returns the part on all ranks.
  std::int64_t agree_on_part(std::int64_t part) const;

  Group& group_;
  std::vector<at::Tensor> parts_;
};

/// Keeps chosen tensors of a value on rank 0, while the rest of it goes to all ranks.
class KeptBack {
 public:
  /// On rank 0, before: takes out what `choose` visits.
  void take(Value& value, ChooseTensors choose);
  /// On every rank, afterwards: puts unscattered tensors in their place.
  void put_back(Value& value, ChooseTensors choose);

 private:
  std::vector<at::Tensor> wholes_;
};

}  // namespace fulmen::detail
