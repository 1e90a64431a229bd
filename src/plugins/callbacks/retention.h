#pragma once

#include <optional>
#include <vector>

#include <fulmen/trainer/results.h>

namespace fulmen::detail {

/// Which files a `ModelCheckpoint` keeps. It touches none.
struct Retention {
  /// What ranks the files, of which some may have no score.
  std::optional<Monitor> monitor = std::nullopt;
  /// Whether the latest file stays whatever its score, and beside it the best.
  bool keeps_latest = false;
  /// -1 is all.
  std::int64_t top_k = 1;

  /// Nothing if `fresh` is not worth a file, and otherwise the paths that it replaces. `kept` is oldest
  /// first.
  std::optional<std::vector<std::filesystem::path>> decide(std::vector<CheckpointInfo> kept,
                                                           const CheckpointInfo& fresh) const;
  /// Of equal ones, the oldest; without any score, the latest. `kept` must not be empty.
  const CheckpointInfo& best_of(const std::vector<CheckpointInfo>& kept) const;
  const CheckpointInfo& worst_of(const std::vector<CheckpointInfo>& kept) const;
  bool is_better(double score, double other) const;
};

}  // namespace fulmen::detail
