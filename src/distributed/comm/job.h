#pragma once

#include "distributed/comm/group.h"
#include "distributed/launch/job_plan.h"

// Starts the ranks that a plan asks for, and makes a group of them.
namespace fulmen::detail {

/// The process's one group under `ddp`. The first call starts or joins it, and it is left at exit.
Group& ddp_group(const JobPlan& plan, const JobSettings& settings);

/// Tells the others that this rank is about to end on purpose, and gives those that it started time to end.
void leave_ddp_group();

/// What a rank of `ddp_spawn` does. On the node's first rank, `result` is a file in memory for the caller.
using RankBody = std::function<void(Group& group, const Descriptor& result)>;

/// Runs `body` on the ranks of the node whose first is at `first`, and returns what that one wrote.
Descriptor spawn_ranks(Placement first, const JobSettings& settings, const RankBody& body);

}  // namespace fulmen::detail
