#pragma once

#include "compute/devices/device_placement.h"
#include "train/metrics/metric_log.h"
#include "train/step/learner.h"

namespace fulmen::detail {

/// After an exception, takes the run back to a point from which a resume does nothing twice and leaves
/// nothing out.
class StepRewind {
 public:
  StepRewind(Group& group, const DevicePlacement& placement, Progress& progress, Accumulation& accumulation,
             Learner& learner, MetricLog& metrics)
      : group_(group),
        generators_(placement.generators()),
        progress_(progress),
        accumulation_(accumulation),
        learner_(learner),
        metrics_(metrics) {}

  /// Call before each training batch. `undo` takes back what the user's code changes from here on.
  void mark(std::vector<std::function<void()>> undo);
  /// Returns whether it has taken a batch back. Collective, unless a rank has died.
  bool rewind(bool automatic_optimization);

 private:
  struct Mark {
    Progress progress;
    Accumulation::Counts counts;
    std::vector<at::Generator> generators;
    EpochMetrics::Mark metrics;
    std::vector<std::function<void()>> undo;
  };

  Group& group_;
  std::vector<at::Generator> generators_;
  Progress& progress_;
  Accumulation& accumulation_;
  Learner& learner_;
  MetricLog& metrics_;
  /// The start of the open group's first batch, and of its latest one if that is another.
  std::optional<Mark> group_start_;
  std::optional<Mark> batch_start_;
};

}  // namespace fulmen::detail
