#pragma once

#include <fulmen/trainer/logger.h>

#include "base/core/checkpoint.h"
#include "train/metrics/accumulator.h"

namespace fulmen::detail {

/// A run's loggers. They are open on rank 0 only.
class LoggerSet {
 public:
  explicit LoggerSet(const std::vector<Logger*>& loggers);

  bool empty() const { return all_.empty(); }
  const std::vector<Logger*>& opened() const { return opened_; }

  void open(const LogTarget& target, const LoadedCheckpoint& saved);
  void write_row(const Accumulators& row, std::int64_t epoch, std::int64_t step) const;
  /// Puts all that was logged into the files, with the `best` checkpoint so far.
  void flush(const std::optional<CheckpointInfo>& best = std::nullopt) const;
  /// If a logger throws, the next call goes on with the others.
  void close(RunStatus status);

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved) const;

 private:
  /// Each with the name of its state in a checkpoint.
  std::vector<std::pair<Logger*, std::string>> all_;
  std::vector<Logger*> opened_;
};

}  // namespace fulmen::detail
