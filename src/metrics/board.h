#pragma once

#include <fulmen/core/metrics.h>

#include "metrics/tally.h"

namespace fulmen::detail {

/// The latest value of every metric, after the ranks have reduced it.
class Board {
 public:
  /// Shows `reduced` here, and adds to `row` those of them that loggers want.
  void post(const Tallies& reduced, Tallies& row);

  /// Reading is what waits for values that are still on a device.
  const Metrics& callback_metrics() const;
  Metrics progress_bar_metrics() const;

  Value save() const { return latest_.save(); }
  void load(const Value& saved);

 private:
  Tallies latest_;
  mutable Metrics read_;
  mutable bool stale_ = false;
};

}  // namespace fulmen::detail
