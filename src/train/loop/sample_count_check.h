#pragma once

#include <map>
#include <vector>

#include <fulmen/data/source.h>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// A graph may have 90 rows of nodes and one of its label, and nothing says which of them its loss is a mean
/// of. That does not matter as long as all batches have the same rows. This throws once it does.
class SampleCountCheck {
 public:
  /// An evaluation loader goes by its index.
  static constexpr std::int64_t training = -1;

  /// For a batch whose samples are its weight in a mean.
  void note(std::int64_t loader, const RankBatch& batch);
  /// Collective.
  void compare_ranks(Group& group) const;

 private:
  /// The rows of each loader's first batch.
  std::map<std::int64_t, std::vector<std::int64_t>> first_;
};

}  // namespace fulmen::detail
