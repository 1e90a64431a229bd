#include "trainer/fit_loop.h"

#include <fulmen/core/messages.h>

#include "launch/placement.h"
#include "trainer/eval_loop.h"
#include "trainer/exchange.h"
#include "trainer/feeds.h"
#include "trainer/journal.h"
#include "trainer/saving.h"
#include "trainer/snapshot.h"
#include "trainer/stop_rule.h"
#include "trainer/train_step.h"

namespace fulmen::detail {
namespace {

bool validates_in_this_epoch(const Run& run) {
  return !run.eval_feeds.empty() &&
         (run.progress.epoch + 1) % run.options.check_val_every_n_epoch.value_or(1) == 0;
}

/// Whether a validation is to follow the batch that comes next.
bool validation_follows(const Run& run) {
  if (!validates_in_this_epoch(run)) return false;
  const Progress& at = run.progress;
  if (!run.validation_interval) return at.exhausted;
  const std::int64_t done = run.options.check_val_every_n_epoch ? at.position.batches : at.total_batches;
  return (done + 1) % *run.validation_interval == 0;
}

void expect_proportional_parts(const std::vector<Value>& ranks) {
  const Value& first = ranks.front().as_list()[2];
  for (const Value& theirs : ranks) {
    const Value& parts = theirs.as_list()[2];
    for (std::size_t i = 0; i < parts.as_list().size(); ++i) {
      if (parts.as_list()[i].as_int() * ranks.front().as_list()[0].as_int() ==
          first.as_list().at(i).as_int() * theirs.as_list()[0].as_int()) {
        continue;
      }
      throw Error(
          "combined_loader: the parts of a batch have ", first, " samples on rank 0 and ", parts,
          " on another, so no weight is right for that rank's loss; give the ranks' streams batches of "
          "one size, and the other parts drop_last");
    }
  }
}

/// Trains until the data runs out or there is a reason to stop.
void run_batches(Run& run, const Feed& feed) {
  Progress& at = run.progress;
  wrap_up_step(run);
  if (at.exhausted || reason_to_stop(run)) return;
  feed.reader->start({.epoch = at.epoch,
                      .from = at.position,
                      .limit = feed.limit,
                      .rank = run.group.rank(),
                      .seed = at.seed,
                      .shuffle = !run.options.overfit_batches,
                      .world_size = run.group.size()});
  while (!at.exhausted && !reason_to_stop(run)) {
    std::optional<Share> share = next_share(run, feed);
    at.exhausted = length_of(run, feed, at.position) == at.position.batches + 1;
    if (agree_on_batch(run, share)) {
      at.validation_owed = at.validation_owed || validation_follows(run);
      train_batch(run, *share);
    } else {
      run_out_of_data(run);
    }
    wrap_up_step(run);
  }
}

/// Returns a reason to stop that leaves the epoch unfinished, if there is one.
std::optional<StopReason> run_epoch(Run& run) {
  Progress& at = run.progress;
  begin_epoch(run);
  run_batches(run, *run.train_feed);
  if (reason_to_stop(run) == StopReason::interrupted) return StopReason::interrupted;
  if (at.exhausted && at.position.batches == 0) return StopReason::no_batches;

  // A run that is told to stop gets a last score. One that reaches max_steps does not, as in Lightning.
  const bool told = (run.stop.request && minimum_met(run)) || reason_to_stop(run) == StopReason::max_time;
  const bool last_score =
      told && validates_in_this_epoch(run) && at.validated_at != at.total_batches && at.position.batches > 0;
  if (last_score || !at.exhausted) mark_cut(run);
  if (last_score && !evaluate(run, OnSignal::give_up)) {
    run.saves.cut = {};
    return StopReason::interrupted;
  }
  end_epoch(run);
  return std::nullopt;
}

}  // namespace

void fit(Run& run, Start start) {
  Progress& at = run.progress;
  begin_fit(run, start);
  if (!start.resumed()) sanity_check(run);

  std::optional<StopReason> reason = start.resumed() ? std::nullopt : reason_to_stop(run);
  if (length_of(run, *run.train_feed) == 0) reason = StopReason::no_batches;
  if (const BatchAmount limit = run.options.limit_train_batches;
      limit == batches(0) || limit == fraction(0)) {
    reason = StopReason::skipped;
  }
  if (!reason) {
    const Moment training(run, Scope::train_epoch);
    begin_training(run, std::exchange(start, {}));
    while (!reason) {
      wrap_up_epoch(run);
      reason = reason_to_stop(run);
      // An epoch that a resume finds open is ended first, as it would have been.
      if (!reason || (at.due != Due::epoch_start && reason != StopReason::max_epochs)) {
        reason = run_epoch(run);
      }
    }
    end_training(run, *reason);
  } else {
    run.stop.reason = reason;
    rank_zero_info("fit stopped: " + stop_message(run, *reason));
  }
  call(run, FULMEN_HOOK(on_fit_end));
}

void begin_fit(Run& run, const Start& start) {
  open_feeds(run);
  configure_optimizers(run);
  if (!start.resumed()) open_records(run, start);
  call(run, FULMEN_HOOK(on_fit_start));
  if (!start.resumed()) return;
  restore_optimization(run, start);
  open_records(run, start);
}

void begin_training(Run& run, const Start& start) {
  run.profiler.restart();
  run.started = std::chrono::steady_clock::now() - std::chrono::duration_cast<std::chrono::nanoseconds>(
                                                       std::chrono::duration<double>(run.progress.elapsed));
  call(run, FULMEN_HOOK(on_train_start));
  if (start.resumed()) restore_moment(run, start);
  settle(run);
}

void begin_epoch(Run& run) {
  Progress& at = run.progress;
  if (at.due != Due::epoch_start) return;
  const std::int64_t every = run.options.reload_dataloaders_every_n_epochs;
  if (run.data.module != nullptr && every > 0 && at.epoch / every != run.feeds_epoch / every) open_feeds(run);
  run.saves.cut = {};  // A request that cut the previous epoch short has been withdrawn.
  at.due = Due::batch;
  const auto& plan = run.training.accumulation_plan;
  if (const auto later = plan.upper_bound(at.epoch); later != plan.begin()) {
    run.context.set_accumulate_grad_batches(std::prev(later)->second);
  }
  call(run, FULMEN_HOOK(on_train_epoch_start));
  settle(run);
}

bool agree_on_batch(Run& run, std::optional<Share>& share) {
  if (run.train_feed && run.train_feed->source->traits().samples) return share.has_value();
  const Profiler::Part part(run.profiler, run.group.size() > 1 ? "communication" : "trainer");
  const Value mine = Value::List{share ? share->samples : -1, run.progress.exhausted,
                                 share ? to_value(share->part_samples) : Value()};
  const std::vector<Value> all = share_values(run.group, "the start of a step", mine);
  std::vector<int> ended;
  std::int64_t total = 0;
  for (int rank = 0; const Value& theirs : all) {
    const std::int64_t samples = theirs.as_list()[0].as_int();
    if (samples < 0) ended.push_back(rank);
    if (samples == 0 && share) share->some_rank_is_empty = true;
    run.progress.exhausted = run.progress.exhausted || theirs.as_list()[1].as_bool();
    total += samples;
    ++rank;
  }
  if (!ended.empty() && std::ssize(ended) < run.group.size()) {
    rank_zero_warn(concat("epoch ", run.progress.epoch, " ends with the shortest stream: that of ",
                          ranks_text(ended), " ran out after ", run.progress.position.batches, " batches"));
  }
  if (share) share->total_samples = total;
  if (ended.empty() && !share->part_samples.empty()) expect_proportional_parts(all);
  return ended.empty();
}

void run_out_of_data(Run& run) {
  Progress& at = run.progress;
  at.exhausted = true;
  if (at.position.batches == 0) return;
  flush_gradients(run, [&] {
    step_schedulers(run, Interval::epoch, /*monitored=*/false);
    const bool ends_with_validation =
        run.train_feed && run.options.check_val_every_n_epoch && validates_in_this_epoch(run);
    at.validation_owed = at.validation_owed || (ends_with_validation && at.validated_at != at.total_batches);
    at.due = Due::step_wrap_up;
  });
}

void wrap_up_step(Run& run) {
  Progress& at = run.progress;
  if (at.due != Due::step_wrap_up) return;
  settle(run);
  if (reason_to_stop(run) == StopReason::interrupted) return;  // The rest is done after the resume.
  const std::int64_t every = run.options.log_every_n_steps;
  if (at.stepped && every > 0 && at.global_step % every == 0) write_row(run, run.journal.step_row);
  if (at.validation_owed && at.pending_batches == 0) {
    if (!evaluate(run, OnSignal::give_up)) return;
    settle(run);
  }
  if (at.stepped) step_schedulers(run, Interval::step, /*monitored=*/true);
  at.due = Due::batch;
}

void end_epoch(Run& run) {
  publish(run, run.journal.training);
  run.progress.due = Due::epoch_wrap_up;
  notify(run, FULMEN_HOOK(on_train_epoch_end), Audience::ordinary);
  publish(run, run.journal.training);
  call(run, FULMEN_HOOK(on_train_epoch_end), Audience::monitors);
}

void wrap_up_epoch(Run& run) {
  Progress& at = run.progress;
  if (at.due != Due::epoch_wrap_up) return;
  publish(run, run.journal.training);
  write_row(run, run.journal.training.row);
  if (at.exhausted) step_schedulers(run, Interval::epoch, /*monitored=*/true);
  at.due = Due::epoch_start;
  at.position = {};
  at.exhausted = false;
  ++at.epoch;
  settle(run);
}

void end_training(Run& run, StopReason reason) {
  run.stop.reason = reason;
  std::string message = "fit stopped: " + stop_message(run, reason);
  if (reason == StopReason::interrupted && saves_checkpoints(run)) {
    message += concat("; saved ", save_checkpoint(run, run.log_dir / "checkpoints" / "interrupted.ckpt", {}));
  }
  wait_for_saves(run);
  rank_zero_info(message);
  const auto estimate = run.training.estimated_steps;
  if (reason == StopReason::max_epochs && estimate && estimate != run.progress.global_step) {
    rank_zero_warn(concat("estimated_stepping_batches gave ", *estimate, ", but the fit has taken ",
                          run.progress.global_step,
                          " steps; a schedule that was built on it is off by that much"));
  }
  const Moment ending(run, Scope::none);
  run.swap.swap_in();
  call(run, FULMEN_HOOK(on_train_end));
  wait_for_saves(run);
  if (run.stop.request && reason != StopReason::interrupted && run.folder) {
    run.folder->record_stop(run.progress.global_step);
  }
}

}  // namespace fulmen::detail
