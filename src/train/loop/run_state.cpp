#include "base/core/messages.h"
#include "base/core/resources.h"
#include "distributed/comm/values.h"
#include "train/checkpoint/saved_progress.h"
#include "train/loop/run.h"

namespace fulmen::detail {
namespace {

/// Adds the file's name to whatever goes wrong.
template <class Work>
void restoring(const LoadedCheckpoint& saved, const char* what, const Work& work) {
  try {
    work();
  } catch (const JobError&) {
    throw;
  } catch (const std::exception&) {
    throw Error("cannot restore ", what, " from ", saved.path, ": ", describe(std::current_exception()));
  }
}

void warn_of_lost_resume_point() {
  rank_zero_warn(
      "the fit stopped within an epoch, and hooks have changed the weights since, so this checkpoint "
      "cannot resume exactly; add a ModelCheckpoint, or save once before the stop");
}

}  // namespace

std::filesystem::path Run::save_checkpoint(const std::filesystem::path& path, const SaveOptions& how) {
  if (phase.checkpoint != nullptr) throw Error("save_checkpoint cannot be called from ", activity.name());
  if (group.has_aborted_a_sum()) {
    throw Error(
        "cannot save: the device had yet to add up gradients that the weights depend on; resume from the "
        "last checkpoint");
  }
  const Profiler::Part part(profiler, "checkpoints");
  if (phase.exception) step_rewind.rewind(participants.model().automatic_optimization);
  std::filesystem::path name = checkpointer.request(path, how);
  if (how.timing == SaveTiming::now) save_requested();
  return name;
}

void Run::save_requested() {
  if (!checkpointer.has_request()) return;
  const Profiler::Part part(profiler, "checkpoints");
  Checkpointer::Request request = checkpointer.take_request();
  loggers.flush(participants.best_checkpoint());
  if (!phase.exception) compare_ranks();

  Snapshot state = whole_snapshot();
  const ShardedTensors sharded(group, Value::List{state.file, state.resume});
  Value checkpoint = checkpointer.assemble(std::move(state));
  if (!checkpointer.apply_resume_point(checkpoint)) warn_of_lost_resume_point();
  weight_swap.save(checkpoint);
  let_hooks_edit(checkpoint);
  model_state.leave_out_base(checkpoint);
  checkpointer.write(std::move(request), std::move(checkpoint), sharded, progress.global_step);
}

void Run::let_hooks_edit(Value& checkpoint) {
  const PhaseGuard saving(phase, Scope::none);
  saving->checkpoint = &checkpoint;
  hooks.call(FULMEN_HOOK(on_save_checkpoint));
}

Snapshot Run::whole_snapshot() {
  Snapshot state = snapshot();
  const std::optional<CheckpointInfo> best = participants.best_checkpoint();
  state.own["best"] =
      best ? to_value(best->path.lexically_proximate(checkpointer.log_target().log_dir)) : Value();
  if (stage == Stage::fit) learner.save_optimizers(state);
  return state;
}

void Run::keep_final_state() {
  Snapshot state;
  try {
    state = whole_snapshot();
  } catch (const JobError&) {
    throw;
  } catch (const std::exception&) {  // A fit may have state that cannot be saved, as long as nobody saves it.
    final_state.fault = describe(std::current_exception());
  }
  if (on_any_rank(group, "the end of a fit", !final_state.fault.empty())) {
    if (final_state.fault.empty()) final_state.fault = "another rank's state cannot be saved";
    return;
  }
  final_state.checkpoint = checkpointer.assemble(std::move(state));
  final_state.lost_resume_point = !checkpointer.apply_resume_point(final_state.checkpoint);
  weight_swap.save(final_state.checkpoint);
  final_state.checkpoint["state_dict"] = Value();
}

std::filesystem::path Run::save_final_state(const FinalState& kept, const Value& sampled_weights,
                                            const FitResult& fit, const std::filesystem::path& path,
                                            const SaveOptions& how) {
  if (!kept.fault.empty() && (!how.weights_only || kept.checkpoint.is_none())) {
    throw Error("save_checkpoint: ", kept.fault);
  }
  const bool changed =
      on_any_rank(group, "save_checkpoint", kept.sample_weights(participants.model()) != sampled_weights);
  if (changed && !how.weights_only) {
    rank_zero_warn(concat(
        "the weights or the registered state have changed since the fit, as by a test of \"best\", so ", path,
        " does not resume it exactly; save before that, or set weights_only"));
  }
  compare_ranks();
  if (kept.lost_resume_point && !how.weights_only) warn_of_lost_resume_point();
  checkpointer.reopen(fit.log_dir, /*listed=*/!changed);
  Value checkpoint = kept.completed(participants.model(), changed);
  from_value(checkpoint.at("epoch"), progress.epoch);
  from_value(checkpoint.at("global_step"), progress.global_step);
  for (const auto& [name, value] : fit.metrics) metrics.log_between_steps(name, value);
  metrics.close_step();  // The hooks see them.
  const ShardedTensors sharded(group, checkpoint);
  SaveOptions at_once = how;
  at_once.timing = SaveTiming::now;
  std::filesystem::path name = checkpointer.request(path, at_once);
  let_hooks_edit(checkpoint);
  checkpointer.write(checkpointer.take_request(), std::move(checkpoint), sharded, progress.global_step);
  from_rank_zero(group, "the end of save_checkpoint", [&] {
    checkpointer.close();
    return Value();
  });
  return name;
}

Snapshot Run::snapshot() {
  Progress at = progress;
  // A last batch that has begun but not ended is still to come.
  if ((phase.exception || phase.scope == Scope::train_batch) && at.due == Due::batch &&
      loaders.epoch_length() > at.position.batches) {
    at.exhausted = false;
  }
  Snapshot state;
  save_progress(at, state);
  model_state.save(state, weight_swap.training_weights());
  participants.save(state);
  if (stage != Stage::fit) return state;
  learner.save(state);
  metrics.save(state);
  loaders.save(state);
  loggers.save(state);
  stop.save(state);
  placement.save(state);
  return state;
}

void Run::wait_for_saves() {
  const Profiler::Part part(profiler, "checkpoints");
  checkpointer.wait();
}

void Run::mark_resume_point() {
  loggers.flush();
  Snapshot state = snapshot();
  learner.save_rates(state);
  checkpointer.set_resume_point(std::move(state), participants.savers());
}

void Run::restore_after_setup(LoadedCheckpoint& saved) {
  const PhaseGuard loading(phase, Scope::none);
  loading->checkpoint = &saved.file;
  const Listener& model = participants.listeners().back();
  restoring(saved, "the model",
            [&] { model_state.restore(saved, [&] { hooks.call(FULMEN_HOOK(on_load_checkpoint), model); }); });
  restoring(saved, "the run", [&] {
    for (const Listener& listener : participants.listeners()) {
      if (&listener != &model) hooks.call(FULMEN_HOOK(on_load_checkpoint), listener);
      participants.restore(listener, saved);
    }
    if (stage != Stage::fit) return;
    restore_progress(saved, progress);
    if (saved.resume().is_none()) return;  // It is Lightning's.
    participants.warn_of_unclaimed_state(saved);
    model_state.restore_weights_at_resume_point(saved);
    learner.accumulation().restore(saved);
    loggers.restore(saved);
    stop.restore(saved);
  });
  saved.file["state_dict"] = Value();  // To make room for the gradients.
  return_freed_memory();
}

void Run::restore_after_fit_start(const LoadedCheckpoint& saved) {
  restoring(saved, "the optimizers", [&] { learner.restore_optimizers(saved); });
}

void Run::restore_after_train_start(const LoadedCheckpoint& saved) {
  rank_zero_info(concat("resuming from ", saved.path, ", at step ", progress.global_step));
  restoring(saved, "the run", [&] {
    if (!saved.resume().is_none()) {
      metrics.restore(saved);
      model_state.restore_modes(saved);
      learner.restore_gradients(saved);
      placement.restore(saved);
    }
    progress.position = loaders.resumed_position(saved);
  });
}

}  // namespace fulmen::detail
