#pragma once

#include <optional>

#include <fulmen/trainer/context.h>
#include <fulmen/trainer/logger.h>

#include "train/runs/identity.h"
#include "train/runs/run_folder.h"

// Which folder a call writes to, and which checkpoint it starts from. Rank 0 alone decides.
namespace fulmen::detail {

struct RunChoice {
  std::optional<RunFolder> folder = std::nullopt;
  LogTarget logs = {};
  /// Empty if the call starts from the model as it is.
  std::filesystem::path file = {};
  Checkpoint checkpoint = {};
  /// Whether its run has been picked for its identity alone.
  bool was_picked = false;
  /// Whether an evaluation has the weights of the run in its folder.
  bool scores_its_run = false;
  /// Newer checkpoints that could not be read.
  std::set<std::filesystem::path> damaged = {};
  /// Whether the optimizers' state stays in the file until it is read, as this rank needs little or none of
  /// it.
  bool maps_optimizers = true;
  decltype(RunOptions::read_objects) read_objects = {};
};

/// What a call asks for.
struct RunRequest {
  RunOptions from;
  WantedRun wanted;
  /// Whether it has logs or checkpoints to write.
  bool needs_folder = false;
};

/// Whether it names no file, but one that a run has recorded.
inline bool is_last_or_best(const std::filesystem::path& ckpt_path) {
  return ckpt_path == "last" || ckpt_path == "best";
}

/// The seed of the run that a call is likely to start from, for a program that has yet to build its model.
std::optional<std::int64_t> stored_seed(const TrainerOptions& options, const RunRequest& request);

RunChoice choose_for_fit(const TrainerOptions& options, const RunRequest& request, bool sharded);

/// `last_fit` is that of the same Trainer.
RunChoice choose_for_evaluation(const TrainerOptions& options, const RunRequest& request,
                                const FitResult& last_fit);

}  // namespace fulmen::detail
