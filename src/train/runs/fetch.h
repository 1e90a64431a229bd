#pragma once

#include <fulmen/trainer/options.h>

#include "train/runs/run_folder.h"

namespace fulmen::detail {

/// Brings the run that a call may go on from out of `remote_dir`, unless its folder here is as new. Returns
/// the names of all runs there. If the store fails, a call that would have to start afresh throws.
RunFolder::Taken fetch_run(const TrainerOptions& options, const std::filesystem::path& ckpt_path);

}  // namespace fulmen::detail
