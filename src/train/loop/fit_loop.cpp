#include "train/loop/fit_loop.h"

#include <fulmen/core/messages.h>

#include "distributed/comm/values.h"
#include "train/loop/checked_options.h"
#include "train/loop/eval_loop.h"

namespace fulmen::detail {

void FitLoop::fit(LoadedCheckpoint saved) {
  begin_fit(saved);
  if (!saved) sanity_check(run_);

  std::optional<StopReason> reason;
  if (!saved) reason = run_.stop.reason();
  if (run_.loaders.training_length() == 0) reason = StopReason::no_batches;
  if (const BatchAmount limit = run_.options.limit_train_batches; is_zero(limit)) {
    reason = StopReason::skipped;
  }
  if (!reason) {
    const PhaseGuard training(run_.phase, Scope::train_epoch);
    begin_training(std::exchange(saved, {}));
    while (!reason) {
      wrap_up_epoch();
      reason = run_.stop.reason();
      // An epoch that a resume finds open is ended first, as it would have been.
      if (!reason || (at_.due != Due::epoch_start && reason != StopReason::max_epochs)) reason = run_epoch();
    }
    end_training(*reason);
  } else {
    run_.stop.conclude(*reason);
    rank_zero_info("fit stopped: " + run_.stop.message());
  }
  run_.run_hook(FULMEN_HOOK(on_fit_end));
}

/// Returns a reason to stop that leaves the epoch unfinished, if there is one.
std::optional<StopReason> FitLoop::run_epoch() {
  begin_epoch();
  run_batches();
  if (run_.stop.interrupted()) return StopReason::interrupted;
  if (at_.exhausted && at_.position.batches == 0) return StopReason::no_batches;

  const bool ends_the_fit = run_.stop.reason() || run_.options.max_epochs.value_or(-1) == at_.epoch + 1;
  const bool last_score = ends_the_fit && at_.position.batches > 0 && lacks_score();
  if (last_score || !at_.exhausted) run_.mark_resume_point();
  if (last_score && !evaluate(run_, OnSignal::abandon)) {
    run_.checkpointer.drop_resume_point();
    return StopReason::interrupted;
  }
  end_epoch();
  return std::nullopt;
}

/// Whether the present weights have yet to be scored on validation data. A stepper has none of its own.
bool FitLoop::lacks_score() {
  return !run_.is_stepper && !run_.loaders.evaluation().empty() && at_.total_batches > 0 &&
         !run_.is_validated();
}

/// Trains until the data runs out or there is a reason to stop.
void FitLoop::run_batches() {
  wrap_up_step();
  if (at_.exhausted || run_.stop.reason()) return;
  OpenLoader& loader = *run_.loaders.training();
  if (!run_.loaders.has_run_dry()) loader.start(pass_from(at_.position));
  while (!at_.exhausted && !run_.stop.reason()) {
    std::optional<RankBatch> batch = run_.loaders.has_run_dry() ? std::nullopt : run_.next_batch(loader);
    at_.exhausted = run_.loaders.epoch_length() == at_.position.batches + 1;
    take_batch(std::move(batch));
  }
}

Pass FitLoop::pass_from(const DataPosition& position) const {
  return {.counts_first_tensor = at_.older_defaults,
          .epoch = at_.epoch,
          .from = position,
          .seed = at_.seed,
          .shuffles_in_memory = at_.shuffles_in_memory};
}

/// After a resume, a rank whose stream has ended may have no batch to go through the others' steps with.
void FitLoop::fetch_stand_in(RankBatch& empty) {
  const std::function<void()> undo = run_.participants.undo_point();
  const Value generators = run_.placement.save_generators();
  Pass pass = pass_from({});
  pass.limit = 1;
  OpenLoader& loader = *run_.loaders.training();
  loader.start(pass);
  const std::optional<RankBatch> first = run_.next_batch(loader);
  if (first) empty.batch = first->batch;
  run_.loaders.keep_stand_in(empty);
  run_.placement.load_generators(generators);
  undo();
}

void FitLoop::take_batch(std::optional<RankBatch> batch, const LossOf& loss_of) {
  if (run_.loaders.agree_on_batch(batch, at_.exhausted)) {
    if (run_.loaders.lacks_stand_in()) fetch_stand_in(*batch);
    at_.validation_owed = at_.validation_owed || run_.loaders.validation_follows();
    train_batch(run_, *batch, loss_of);
  } else {
    run_out_of_data();
  }
  wrap_up_step();
}

void FitLoop::begin_fit(const LoadedCheckpoint& saved) {
  run_.open_loaders();
  loaders_epoch_ = at_.epoch;
  ModelBase& model = run_.participants.model();
  run_.activity.during("configure_optimizers", [&] {
    run_.optimizers.configure(model.configure_optimizers(run_.context), run_.group,
                              run_.accumulation.has_plan());
  });

  run_.on_rank_zero("the comparison of runs", [&] {
    run_.identity.settle(run_.optimizers.identity(), saved, run_.checkpointer.was_picked());
  });
  if (const Value change =
          from_rank_zero(run_.group, "the comparison of validations",
                         [&] { return to_value(run_.identity.change_of_validation(saved)); });
      !change.is_none()) {
    rank_zero_info("the run's earlier scores no longer count, and their files are kept, as " +
                   change.as_string());
    run_.checkpointer.release_files();
  }

  // This comes after the checks, so that a call that was bound to fail leaves the folder as it was.
  const auto open_records = [&] {
    if (run_.group.rank() != 0) return;
    run_.checkpointer.record_start(run_.identity.all(saved.resized), saved,
                                   /*pins=*/saved.path == normal_path(run_.from.ckpt_path));
    run_.record.begin(run_.checkpointer.folder(), static_cast<bool>(saved), run_.group.place());
    run_.update_record();
    run_.loggers.open(run_.checkpointer.log_target(), saved);
    for (Logger* logger : run_.loggers.opened()) logger->log_hyperparams(model.hyperparameters());
  };
  if (!saved) open_records();
  run_.run_hook(FULMEN_HOOK(on_fit_start));
  if (!saved) return;
  run_.restore_after_fit_start(saved);
  open_records();
}

void FitLoop::begin_training(const LoadedCheckpoint& saved) {
  run_.profiler.restart();
  run_.stop.start_clock();
  run_.run_hook(FULMEN_HOOK(on_train_start));
  run_.sync_step();
  if (saved) run_.restore_after_train_start(saved);
  run_.finite.begin(run_.all_weights());
  if (run_.is_stepper || run_.participants.saves_on_exception())
    run_.buffer_copies.emplace(run_.participants.model());
}

void FitLoop::begin_epoch() {
  if (at_.due != Due::epoch_start) return;
  const std::int64_t every = run_.options.reload_dataloaders_every_n_epochs;
  if (run_.data.module != nullptr && every > 0 && at_.epoch / every != loaders_epoch_ / every) {
    run_.open_loaders();
    loaders_epoch_ = at_.epoch;
  }
  run_.checkpointer.drop_resume_point();  // A request that cut the previous epoch short has been withdrawn.
  at_.due = Due::batch;
  run_.loaders.forget_pass();
  run_.accumulation.begin_epoch(at_.epoch);
  run_.run_hook(FULMEN_HOOK(on_train_epoch_start));
  run_.sync_step();
}

void FitLoop::run_out_of_data() {
  at_.exhausted = true;
  if (at_.position.batches == 0) return;
  flush_gradients(run_, [&] {
    run_.optimizers.count(Interval::epoch);
    const bool ends_with_validation = run_.options.check_val_every_n_epoch &&
                                      !run_.options.val_check_interval.time() &&
                                      run_.loaders.validates_in_this_epoch();
    at_.validation_owed =
        at_.validation_owed || (ends_with_validation && at_.validated_at != at_.total_batches);
    at_.due = Due::step_wrap_up;
  });
}

void FitLoop::wrap_up_step() {
  if (at_.due == Due::step_wrap_up) record_step();
  // At the end of an epoch, the checkpoints are still to come.
  if (at_.has_new_scores && at_.due == Due::batch && !at_.exhausted && !run_.stop.reason()) follow_scores();
}

void FitLoop::follow_scores() {
  if (std::exchange(at_.has_new_scores, false)) run_.run_hook(FULMEN_HOOK(on_scores_recorded));
}

void FitLoop::record_step() {
  run_.sync_step();
  if (run_.stop.interrupted()) return;  // The rest is done after the resume.
  const std::int64_t every = run_.options.log_every_n_steps;
  if (at_.stepped && every > 0 && at_.global_step % every == 0) run_.metrics.write_step_row();
  at_.validation_owed = at_.validation_owed || run_.loaders.validation_is_overdue(run_.stop.elapsed());
  if (at_.validation_owed && run_.accumulation.pending() == 0) {
    const bool by_clock = run_.options.val_check_interval.time().has_value();
    if (by_clock) at_.validated_seconds = run_.stop.elapsed();  // For the checkpoints of this validation.
    if (!evaluate(run_, OnSignal::abandon)) return;
    run_.sync_step();
    if (by_clock) at_.validated_seconds = run_.stop.elapsed();
  }
  if (at_.stepped) step_monitoring_schedulers(Interval::step);
  at_.due = Due::batch;
}

void FitLoop::end_epoch() {
  run_.metrics.reduce_epoch();
  at_.due = Due::epoch_wrap_up;
  at_.has_new_scores = true;
  run_.hooks.call(FULMEN_HOOK(on_train_epoch_end), Audience::ordinary);
  run_.metrics.reduce_epoch();
  run_.run_hook(FULMEN_HOOK(on_train_epoch_end), Audience::monitors);
}

void FitLoop::wrap_up_epoch() {
  if (at_.due != Due::epoch_wrap_up) return;
  follow_scores();
  run_.metrics.reduce_epoch();
  run_.metrics.write_epoch_row();
  if (at_.exhausted) step_monitoring_schedulers(Interval::epoch);
  at_.due = Due::epoch_start;
  at_.position = {};
  at_.exhausted = false;
  ++at_.epoch;
  run_.sync_step();
}

void FitLoop::step_monitoring_schedulers(Interval interval) {
  const auto measured_at = [&](const std::string& name) -> std::optional<std::int64_t> {
    if (const auto score = run_.metrics.latest().measurement(name, at_.total_batches)) return score->batches;
    if (!run_.context.awaits_validation_for(name))
      run_.context.callback_metrics().at(name, "the learning-rate scheduler");
    return std::nullopt;
  };
  run_.optimizers.follow_metrics(interval, measured_at, run_.context);
}

void FitLoop::end_training(StopReason reason) {
  run_.stop.conclude(reason);
  run_.finite.expect_finite(run_.all_weights());
  if (reason != StopReason::interrupted) {
    follow_scores();
    // Hooks have ended the fit after the last epoch's validation, or have changed the weights.
    if (lacks_score()) {
      if (!run_.checkpointer.has_resume_point()) run_.mark_resume_point();
      if (!evaluate(run_, OnSignal::abandon)) run_.stop.conclude(reason = StopReason::interrupted);
    }
  }
  std::string message = "fit stopped: " + run_.stop.message();
  if (reason == StopReason::interrupted && !run_.participants.savers().empty()) {
    const std::filesystem::path file = run_.context.log_dir() / "checkpoints" / "interrupted.ckpt";
    message += concat("; saved ", run_.save_checkpoint(file, {}));
  }
  run_.wait_for_saves();
  rank_zero_info(message);
  run_.learner.end_training();
  if (reason == StopReason::max_epochs) run_.accumulation.check_estimate(at_.global_step);

  const PhaseGuard ending(run_.phase, Scope::none);
  run_.weight_swap.swap_in();
  run_.run_hook(FULMEN_HOOK(on_train_end));
  run_.wait_for_saves();
  if (run_.stop.is_requested() && reason != StopReason::interrupted)
    run_.checkpointer.record_stop(at_.global_step);
}

}  // namespace fulmen::detail
