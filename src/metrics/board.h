#pragma once

#include <fulmen/core/convert.h>
#include <fulmen/core/metrics.h>

#include "metrics/tally.h"

namespace fulmen::detail {

/// The latest value of every metric, after the ranks have reduced it.
class Board {
 public:
  /// Shows `reduced` here, as measured after so many training `batches`, and adds to `row` those of them that
  /// loggers want.
  void post(const Tallies& reduced, std::int64_t batches, Tallies& row);

  const Tally* find(std::string_view name) const { return latest_.find(name); }
  std::int64_t measured_at(std::string_view name) const { return measured_at_.find(name)->second; }

  /// Reading is what waits for values that are still on a device.
  const Metrics& callback_metrics() const;
  Metrics progress_bar_metrics() const;

  Value save() const { return latest_.save(); }
  Value save_ages() const { return to_value(measured_at_); }
  /// A value that `ages` lacks counts as measured after `otherwise` batches.
  void load(const Value& saved, const Value* ages, std::int64_t otherwise);

 private:
  Tallies latest_;
  std::map<std::string, std::int64_t, std::less<>> measured_at_;
  mutable Metrics read_;
  mutable bool stale_ = false;
};

}  // namespace fulmen::detail
