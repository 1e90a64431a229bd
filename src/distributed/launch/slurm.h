#pragma once

#include <optional>
#include <string>

#include "distributed/launch/placement.h"

namespace fulmen::detail {

/// This process as one of the tasks that `srun` started, if it is one. The address is the step's first host.
std::optional<Placement> slurm_step();

/// The first host of the allocation, or nothing.
std::string slurm_first_host();

/// The job as `scontrol` names it: "123", or "120_3" within an array.
std::optional<std::string> slurm_job();

/// Asks SLURM to put the job back in the queue, and says how that went.
void slurm_requeue();

}  // namespace fulmen::detail
