#pragma once

#include <optional>

#include "distributed/group.h"
#include "distributed/job_plan.h"

// The group of `ddp`, in which every rank runs `main`.
namespace fulmen::detail {

/// The place that this process was given, if another rank started it.
const std::optional<Placement>& inherited_place();

/// The process's one lasting group. The first call starts or joins it, and it is left at exit.
Group& lasting_group(const JobPlan& plan, const JobSettings& settings);
bool has_lasting_group();

/// Tells the others that this rank is about to end on purpose, and gives those that it started time to end.
void leave_lasting_group();

}  // namespace fulmen::detail
