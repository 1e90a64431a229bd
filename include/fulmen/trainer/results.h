#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <fulmen/core/fields.h>
#include <fulmen/core/metrics.h>

// What the Trainer hands back. All of it is the same on every rank, and in the caller of ddp_spawn.
namespace fulmen {

enum class StopReason : std::uint8_t {
  /// The fit has had `max_epochs` epochs.
  max_epochs,
  /// It has taken `max_steps` optimizer steps.
  max_steps,
  /// It has trained for `max_time`.
  max_time,
  /// `ctx.request_stop` was called, by `EarlyStopping` for one, or a stepper was told to finish.
  should_stop,
  /// The training loader gave no batch.
  no_batches,
  /// `limit_train_batches` is 0.
  skipped,
  /// A signal came, and the program's own handler let it go on.
  interrupted,
};

/// A checkpoint, and the moment at which it was taken.
struct CheckpointInfo {
  /// The epoch in which it was taken, from 0.
  std::int64_t epoch = 0;
  /// Without the validation metrics of other weights.
  Metrics metrics = {};
  /// On the machine of rank 0.
  std::filesystem::path path = {};
  /// The monitored metric, or NaN if there is none.
  double score = 0;
  /// The optimizer steps before it.
  std::int64_t step = 0;
  FULMEN_FIELDS(epoch, metrics, path, score, step)
};

/// A checkpoint as its run lists it.
struct SavedFile {
  /// Its file and its score.
  CheckpointInfo info = {};
  /// What the callback that saved it has called itself, if anything.
  std::string owner = {};
  /// Whether it lacks what a resume needs.
  bool weights_only = false;
  FULMEN_FIELDS(info, owner, weights_only)
};

struct FitResult {
  /// The best checkpoint of the first callback that has scores for them, or else the latest one.
  std::optional<CheckpointInfo> best = std::nullopt;
  /// The epochs that have ended, one that was cut short included.
  std::int64_t current_epoch = 0;
  /// The optimizer steps that the run has taken.
  std::int64_t global_step = 0;
  /// The run's folder.
  std::filesystem::path log_dir = {};
  /// The latest value of everything that was logged.
  Metrics metrics = {};
  /// What the last validation collected.
  Outputs outputs = {};
  /// With the `profiler` option, the seconds that rank 0 spent on each part of the work.
  Metrics profile = {};
  /// Why the fit has ended, in words.
  std::string stop_message = {};
  /// The same as a value.
  StopReason stop_reason = StopReason::max_epochs;
  FULMEN_FIELDS(best, current_epoch, global_step, log_dir, metrics, outputs, profile, stop_message,
                stop_reason)
};

/// With several loaders, names end in "/dataloader_idx_N".
struct EvalResult {
  /// What the evaluation has logged, over all batches and ranks.
  Metrics metrics = {};
  /// What it has collected, in the order of the samples.
  Outputs outputs = {};
};

}  // namespace fulmen
