#include "checkpoint/saved_progress.h"
#include "core/messages.h"
#include "core/resources.h"
#include "trainer/run.h"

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

}  // namespace

std::filesystem::path Run::save_checkpoint(const std::filesystem::path& path, const SaveOptions& how) {
  if (phase.checkpoint != nullptr) throw Error("save_checkpoint cannot be called from ", activity.name());
  if (group.has_cut_off_a_sum()) {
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
  const std::optional<CheckpointInfo> best = participants.best_checkpoint();
  loggers.flush(best);

  Snapshot state = snapshot();
  state.own["best"] =
      best ? to_value(best->path.lexically_proximate(checkpointer.log_target().log_dir)) : Value();
  if (stage == Stage::fit) learner.save_optimizers(state);
  const ShardedParts sharded(group, Value::List{state.file, state.resume});
  Value checkpoint = checkpointer.assemble(std::move(state));
  weight_swap.save(checkpoint);
  {
    const PhaseGuard saving(phase, Scope::none);
    saving->checkpoint = &checkpoint;
    hooks.call(FULMEN_HOOK(on_save_checkpoint));
  }
  model_state.leave_out_base(checkpoint);
  checkpointer.write(std::move(request), std::move(checkpoint), sharded, progress.global_step);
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
  state.rank["generators"] = placement.save_generators();
  return state;
}

void Run::wait_for_saves() {
  const Profiler::Part part(profiler, "checkpoints");
  checkpointer.wait();
}

void Run::mark_cut() {
  loggers.flush();
  Snapshot state = snapshot();
  learner.save_rates(state);
  checkpointer.set_cut(std::move(state), participants.savers());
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
    model_state.restore_weights_at_cut(saved);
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
      if (!saved.rank().is_none()) placement.load_generators(saved.rank().at("generators"));
    }
    progress.position = loaders.resumed_position(saved);
  });
}

}  // namespace fulmen::detail
