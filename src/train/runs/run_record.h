#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include <fulmen/core/value.h>
#include <fulmen/trainer/results.h>

#include "distributed/launch/placement.h"

namespace fulmen::detail {

inline constexpr const char* record_name = "run.json";

/// How a fit stands.
struct RunNews {
  std::optional<CheckpointInfo> best;
  std::int64_t epoch = 0;
  std::int64_t global_step = 0;
  Value hyperparameters;
  /// Why it has ended, or its error.
  std::string message = {};
  Metrics metrics;
  double seconds = 0;
  /// "running", "finished", "interrupted" or "failed".
  const char* status = "running";
  std::optional<StopReason> stop_reason = std::nullopt;
};

/// Keeps a run's run.json, which docs/reference/formats.md describes. Training never fails for its sake.
class RunRecord {
 public:
  /// Without a `folder`, nothing is written.
  void begin(std::optional<std::filesystem::path> folder, bool resumes, const Placement& place);
  bool has_begun() const { return folder_.has_value(); }
  /// Whether the file is some seconds old.
  bool is_due() const { return folder_ && std::chrono::steady_clock::now() >= due_; }
  void write(const RunNews& news);

  /// Adds an evaluation's metrics to the record of a fit, if the folder has one.
  static void add_metrics(const std::filesystem::path& folder, const Metrics& metrics);

 private:
  std::optional<std::filesystem::path> folder_;
  std::string started_;
  Placement place_;
  std::chrono::steady_clock::time_point due_;
  bool has_warned_ = false;
};

/// Whether the process that a "running" record speaks of is gone.
bool is_dead(const std::filesystem::path& folder, const std::string& host);

}  // namespace fulmen::detail
