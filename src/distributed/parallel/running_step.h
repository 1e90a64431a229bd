#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// What a layer that communicates needs of the `training_step` in which it runs.
struct RunningStep {
  /// The group, for a collective called `name`.
  std::function<Group&(std::string_view name)> group_for;
  /// Those of this rank's batch.
  std::function<std::int64_t()> batch_size;
  std::function<double()> loss_weight;
  /// The name of a parameter or a buffer in the model. It is empty for any other tensor.
  std::function<std::string(const at::Tensor&)> name_of;
  /// Whether every batch norm uses all ranks' samples. `SyncBatchNorm` does in any case.
  bool syncs_every_batch_norm = false;
};

/// Null unless this thread is in a `training_step` that other ranks are in too. The object lives as long as
/// its run.
inline thread_local const RunningStep* running_step = nullptr;

}  // namespace fulmen::detail
