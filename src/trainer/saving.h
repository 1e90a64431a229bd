#pragma once

#include "trainer/run.h"

// When and how checkpoints reach the disk.
namespace fulmen::detail {

/// `Context::save_checkpoint`.
std::filesystem::path save_checkpoint(Run& run, const std::filesystem::path& path,
                                      const SaveOptions& options);

/// Copies the state for the background saves that have been asked for, if any, and starts writing them.
void take_requested_checkpoint(Run& run);

/// Throws if a background save has failed.
void expect_saves_sound(Run& run);
/// Returns once every file is on the disk. Collective.
void wait_for_saves(Run& run);

/// Keeps what a resume needs to go on from here, although the hooks that end an epoch are about to run.
void mark_cut(Run& run);

bool saves_checkpoints(const Run& run);
std::optional<CheckpointInfo> best_checkpoint(const Run& run);

}  // namespace fulmen::detail
