#pragma once

#include <functional>

#include "core/files.h"
#include "distributed/group.h"

namespace fulmen::detail {

/// What a forked rank does. On the node's first rank, `result` is a file in memory for the caller.
using RankBody = std::function<void(Group& group, const Descriptor& result)>;

/// Forks the ranks of the node whose first is at `first`, and waits for them, passing caught signals on.
/// Returns what the first wrote, or throws a `JobError` with the cause of their failure.
Descriptor spawn_ranks(Placement first, const JobSettings& settings, const RankBody& body);

/// Runs `count`, which gives a number below 256, in a process of its own. It is 0 if that fails.
int count_in_fork(const std::function<int()>& count);

}  // namespace fulmen::detail
