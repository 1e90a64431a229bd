#pragma once

#include "base/core/checkpoint.h"
#include "train/metrics/metric_reducer.h"
#include "train/metrics/totals.h"

namespace fulmen::detail {

/// What this rank has logged on epoch, since the last reduction.
class EpochMetrics {
 public:
  Accumulators& values() { return values_; }
  MetricTotals& totals() { return totals_; }

  /// The results over all ranks, with those that are not scalars in `others`. It starts afresh. Collective.
  Accumulators reduce(Group& group, MetricReducer& reducer, Outputs& others);

  using Mark = std::pair<Accumulators, MetricTotals::Mark>;
  Mark mark() const { return {values_, totals_.mark()}; }
  void rewind(const Mark& mark);

  /// Collective, unless a rank has died.
  void save(Group& group, Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);

 private:
  Accumulators compute_totals(Group& group, Outputs& others) const;

  Accumulators values_;
  MetricTotals totals_;
  /// The results of the totals at a checkpoint, in case no later batch says how to compute them.
  Accumulators carried_;
};

}  // namespace fulmen::detail
