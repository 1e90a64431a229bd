#pragma once

#include <cstdint>
#include <functional>

#include <fulmen/trainer/collectives.h>

namespace fulmen::detail {

/// What a layer that communicates needs of the `training_step` in which it runs.
struct RunningStep {
  Collectives& ranks;
  /// Those of this rank's batch.
  std::function<std::int64_t()> batch_size;
  std::function<double()> loss_weight;
};

/// Null unless this thread is in a `training_step`. The object lives as long as its run.
inline thread_local const RunningStep* running_step = nullptr;

}  // namespace fulmen::detail
