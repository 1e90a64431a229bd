#pragma once

#include <array>
#include <atomic>
#include <functional>

#include "base/core/files.h"
#include "distributed/launch/placement.h"

// Starts the ranks of `ddp_spawn`.
namespace fulmen::detail {

/// What a forked rank tells the caller, in memory that they share.
struct RankStatus {
  std::atomic<bool> alive;
  std::atomic<bool> joined;
  std::atomic<bool> done;
  std::array<char, 8189> failure;

  /// Keeps the first cause only.
  void note_failure(const std::string& cause);
};

/// What a forked rank does. Only the node's first rank inherits the `listener`.
using RankMain = std::function<void(const Placement& place, Descriptor listener, RankStatus& status)>;

/// Forks the ranks of the node whose first is at `first`, and waits for them, passing caught signals on.
/// Throws a `JobError` with the cause if one ends before it is `done`.
void fork_ranks(const Placement& first, Descriptor listener, const RankMain& body);

/// Runs `count`, which gives a number below 256, in a process of its own. It is 0 if that fails.
int count_in_fork(const std::function<int()>& count);

}  // namespace fulmen::detail
