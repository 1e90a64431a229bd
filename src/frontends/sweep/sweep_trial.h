#pragma once

#include <fulmen/cli/cli.h>

#include "frontends/sweep/sweep_folder.h"

namespace fulmen::detail {

/// In a process that a sweep has started: turns `config` into the trial's. Returns the program's `options`
/// with what pauses the trial and records its result.
cli::Options as_trial(const SweepPlan& plan, const SweepFolder& folder, Config& config, cli::Options options);

}  // namespace fulmen::detail
