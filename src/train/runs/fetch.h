#pragma once

#include <fulmen/trainer/options.h>

#include "train/runs/identity.h"
#include "train/runs/run_folder.h"

namespace fulmen::detail {

/// Brings the run that a call may go on from out of `remote_dir`, unless its folder here is as new. Returns
/// the names of all runs there. If the store fails, a call that would have to start afresh throws. `wanted`
/// is null if the call asks for no run.
RunFolder::Taken fetch_run(const TrainerOptions& options, const WantedRun* wanted);

}  // namespace fulmen::detail
