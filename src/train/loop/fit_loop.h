#pragma once

#include "train/loop/train_step.h"

namespace fulmen::detail {

/// A fit, between `Run::open` and `Run::close`:
///
///     configure_optimizers, on_fit_start, the sanity check, on_train_start
///     until there is a reason to stop:
///       on_train_epoch_start
///       for each batch: on_train_batch_start ... on_train_batch_end, then a validation if one is due
///       on_train_epoch_end, on_scores_recorded
///     a validation, if the last weights have no score
///     on_train_end, on_fit_end
///
/// It does whatever `Progress` says is due, so a resume needs no mode of its own.
class FitLoop {
 public:
  explicit FitLoop(Run& run) : run_(run), at_(run.progress) {}

  void fit(LoadedCheckpoint saved);

  // Its parts, which a stepper calls as its owner goes.

  void begin_fit(const LoadedCheckpoint& saved);
  void begin_training(const LoadedCheckpoint& saved);
  /// Each of these three does nothing unless it is due.
  void begin_epoch();
  void wrap_up_step();
  void wrap_up_epoch();
  /// Trains on the batch if every rank has one, and otherwise ends the data.
  void take_batch(std::optional<RankBatch> batch, const LossOf& loss_of = loss_of_training_step);
  /// Ends an epoch whose last batch was not known to be the last.
  void run_out_of_data();
  /// Calls `on_train_epoch_end`. An epoch that has data left counts as ended, but a resume goes on within it.
  void end_epoch();
  void end_training(StopReason reason);

 private:
  std::optional<StopReason> run_epoch();
  void run_batches();
  Pass pass_from(const DataPosition& position) const;
  void fetch_stand_in(RankBatch& empty);
  bool lacks_score();
  /// The loggers' row, a validation if one is owed, and the schedulers that follow a metric.
  void record_step();
  /// Calls `on_scores_recorded`, if that is due.
  void follow_scores();
  void step_monitoring_schedulers(Interval interval);

  Run& run_;
  Progress& at_;
  /// The epoch in which the loaders were asked for.
  std::int64_t loaders_epoch_ = 0;
};

}  // namespace fulmen::detail
