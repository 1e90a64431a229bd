#pragma once

#include <fulmen/trainer/context.h>

#include "base/core/checkpoint.h"
#include "train/metrics/accumulator.h"

namespace fulmen::detail {

/// The latest value of every metric, after the ranks have reduced it.
class LatestMetrics {
 public:
  /// Takes in `reduced`, as measured after so many training `batches`, and adds to `row` what loggers want.
  void update(const Accumulators& reduced, std::int64_t batches, Accumulators& row);

  /// `batches` is the number of training batches so far.
  std::optional<Measurement> measurement(std::string_view name, std::int64_t batches) const;

  /// Notes that the latest values of these names are a validation's.
  void note_validated(const Accumulators& reduced);
  const NameSet& validated() const { return validated_; }

  /// Reading is what waits for values that are still on a device.
  const Metrics& callback_metrics() const;
  Metrics progress_bar_metrics() const;

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);

 private:
  Accumulators latest_;
  std::map<std::string, std::int64_t, std::less<>> measured_at_;
  NameSet validated_;
  mutable Metrics read_;
  mutable bool stale_ = false;
};

}  // namespace fulmen::detail
