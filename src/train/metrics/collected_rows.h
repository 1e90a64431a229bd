#pragma once

#include <map>
#include <string>
#include <vector>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// An evaluation batch: the number of its loader, and its own within that.
using BatchPlace = std::pair<std::int64_t, std::int64_t>;

/// What this rank has given to `collect` in an evaluation.
class CollectedRows {
 public:
  void add(const std::string& name, const BatchPlace& batch, const at::Tensor& rows);
  /// Removes the rows of the latest batch, and returns them joined.
  Outputs take(const BatchPlace& batch);
  /// Removes all rows, and puts those of all ranks into `outputs`, in the dataset's order. Collective.
  void join(Group& group, Outputs& outputs);

 private:
  std::map<std::string, std::vector<std::pair<BatchPlace, at::Tensor>>> pieces_;
};

}  // namespace fulmen::detail
