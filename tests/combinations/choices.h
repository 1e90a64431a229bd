#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <fulmen/core/fields.h>

// What a seed draws. A feature joins with a field here, a line in draw.cpp, and its use in run.cpp or in the
// model or data of that run. Kinds are named in text, so that a failure reads well. "" and 0 mean none.
namespace fulmen::testing {

struct DataChoices {
  std::int64_t batch_size = 1;
  bool drop_last = false;
  std::int64_t limit_batches = 0;
  std::string loader;
  bool noise = false;
  /// Whether a stream's samples pass through a replay buffer.
  bool replay = false;
  std::int64_t samples = 0;
  /// Those of a combined loader's second part.
  std::int64_t second_samples = 0;
  bool shuffle = false;
  std::int64_t val_samples = 0;
  std::int64_t workers = 0;
  FULMEN_FIELDS(batch_size, drop_last, limit_batches, loader, noise, replay, samples, second_samples, shuffle,
                val_samples, workers)

  bool combined() const { return loader == "max_size_cycle" || loader == "min_size"; }
  bool streams() const { return loader.ends_with("stream"); }
};

struct ModelChoices {
  bool batch_norm = false;
  bool complex_weights = false;
  bool dropout = false;
  /// Whether a part of the model comes from a .pt2 file.
  bool exported = false;
  /// Whether it has a convolution, attention and norms, for which the CPU has kernels of Fulmen's own.
  bool images = false;
  /// Whether the loss is a mean over tokens, of which some samples have none.
  bool loss_weights = false;
  bool manual = false;
  /// Whether the optimizer holds a tensor that the model does not own.
  bool outside_tensor = false;
  /// Whether the second step overflows float16.
  bool overflow = false;
  bool recompute = false;
  bool tied_weights = false;
  FULMEN_FIELDS(batch_norm, complex_weights, dropout, exported, images, loss_weights, manual, outside_tensor,
                overflow, recompute, tied_weights)
};

struct OptimizerChoices {
  std::string clipping;
  std::int64_t frequency = 1;
  bool fused = false;
  std::string interval;
  std::string kind;
  /// What a plateau scheduler watches.
  std::string monitor;
  /// What the usual rate is multiplied by.
  double rate_factor = 1;
  std::string scheduler;
  /// What it counts.
  std::string warmup;
  FULMEN_FIELDS(clipping, frequency, fused, interval, kind, monitor, rate_factor, scheduler, warmup)
};

struct CheckpointChoices {
  bool background = false;
  std::string dirpath;
  std::int64_t every_n_steps = 0;
  std::string filename;
  std::string monitor;
  bool save_last = false;
  std::int64_t top_k = 1;
  bool weights_only = false;
  FULMEN_FIELDS(background, dirpath, every_n_steps, filename, monitor, save_last, top_k, weights_only)
};

struct CallbackChoices {
  /// What the accumulation is multiplied by in the second epoch.
  std::int64_t accumulation_factor = 0;
  std::string averaging;
  std::vector<CheckpointChoices> checkpoints;
  /// The metric that it watches.
  std::string early_stopping;
  bool finetuning = false;
  /// The interval of a `LearningRateMonitor`.
  std::string lr_monitor;
  bool periodic_on_rank_zero = false;
  std::int64_t periodic_steps = 0;
  std::string pruning;
  bool spike_detection = false;
  std::int64_t stop_at_step = 0;
  FULMEN_FIELDS(accumulation_factor, averaging, checkpoints, early_stopping, finetuning, lr_monitor,
                periodic_on_rank_zero, periodic_steps, pruning, spike_detection, stop_at_step)
};

struct KillChoices {
  /// When it comes, among the hook calls that the run has left.
  std::int64_t percent = 0;
  /// Whose hook calls are counted.
  std::int64_t rank = 0;
  std::string signal;
  FULMEN_FIELDS(percent, rank, signal)
};

struct Choices {
  /// No seed draws it: it is FULMEN_ACCELERATOR, or the CPU.
  std::string accelerator;
  std::int64_t accumulate = 1;
  CallbackChoices callbacks;
  bool compile = false;
  DataChoices data;
  /// The steps that the run has taken before, with other options.
  std::int64_t earlier_steps = 0;
  std::vector<KillChoices> kills;
  std::int64_t log_every_n_steps = 1;
  /// Whether only the remote copy is left after a kill.
  bool loses_disk = false;
  std::int64_t max_epochs = 1;
  std::int64_t max_steps = 0;
  std::int64_t min_epochs = 0;
  ModelChoices model;
  /// From that step on, one leg has a weight that is NaN.
  std::int64_t nan_at_step = 0;
  OptimizerChoices optimizer;
  std::string precision;
  std::int64_t ranks = 1;
  /// Whether `remote_dir` keeps a copy of the run.
  bool remote = false;
  bool save_frozen_weights = true;
  std::int64_t seed = 0;
  bool shard = false;
  bool sync_batchnorm = true;
  std::int64_t val_batches = 1;
  /// When it comes, such as every `val_batches` batches.
  std::string validation;
  FULMEN_FIELDS(accelerator, accumulate, callbacks, compile, data, earlier_steps, kills, log_every_n_steps,
                loses_disk, max_epochs, max_steps, min_epochs, model, nan_at_step, optimizer, precision,
                ranks, remote, save_frozen_weights, seed, shard, sync_batchnorm, val_batches, validation)
};

/// A combination that Fulmen is to accept. It depends on the seed alone.
Choices draw(std::int64_t seed);

/// The leg that has taken the `earlier_steps`.
Choices earlier_leg(Choices choices);

/// The same without what may depend on how the work is split, and with the work split in some way.
Choices splittable(Choices choices);

/// The same work for one process, with one large batch in place of each group of all ranks.
Choices merged(Choices choices);

/// Whether `error` refuses a combination that Fulmen may either get right or refuse.
bool is_fair_refusal(const Choices& choices, const std::string& error);

}  // namespace fulmen::testing
