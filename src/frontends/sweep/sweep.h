#pragma once

#include "frontends/sweep/sweep_folder.h"

namespace fulmen::detail {

/// Checks the plan against the config and the folder. Outside a trial, that leaves the config changed.
SweepFolder open_sweep(const SweepPlan& plan, Config& config);

/// Runs the trials that are left, and prints the table and the best one. Throws if all have failed.
void run_sweep(const SweepPlan& plan, const SweepFolder& folder, int ranks_per_trial);

}  // namespace fulmen::detail
