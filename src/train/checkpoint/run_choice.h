#pragma once

#include <optional>

#include <fulmen/trainer/context.h>
#include <fulmen/trainer/logger.h>

#include "base/core/checkpoint.h"
#include "train/runs/run_folder.h"

// Which folder a call writes to, and which checkpoint it starts from. Rank 0 alone decides.
namespace fulmen::detail {

struct RunChoice {
  std::optional<RunFolder> folder = std::nullopt;
  LogTarget logs = {};
  /// Empty if the call starts from the model as it is.
  std::filesystem::path file = {};
  Checkpoint checkpoint = {};
  /// Newer checkpoints that could not be read.
  std::set<std::filesystem::path> damaged = {};
  /// Whether the optimizers' state stays in the file until it is read, as this rank needs little or none of
  /// it.
  bool maps_optimizers = true;
};

RunChoice choose_for_fit(const TrainerOptions& options, const std::filesystem::path& ckpt_path,
                         bool needs_folder, bool sharded);

/// `last_fit` is that of the same Trainer.
RunChoice choose_for_evaluation(const TrainerOptions& options, const std::filesystem::path& ckpt_path,
                                bool needs_folder, const FitResult& last_fit);

}  // namespace fulmen::detail
