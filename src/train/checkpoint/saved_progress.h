#pragma once

#include "base/core/checkpoint.h"
#include "train/progress.h"

// Progress goes into a checkpoint in two forms, Fulmen's and Lightning's, so that each trainer can continue
// the other's runs.
namespace fulmen::detail {

void save_progress(const Progress& at, Checkpoint& state);
void restore_progress(const LoadedCheckpoint& saved, Progress& at);

}  // namespace fulmen::detail
