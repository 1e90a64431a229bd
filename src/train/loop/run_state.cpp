#include "base/core/fingerprint.h"
#include "base/core/messages.h"
#include "base/core/resources.h"
#include "base/formats/mapped_files.h"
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
  if (phase.exception && step_rewind.rewind(participants.model().automatic_optimization) &&
      !participants.saves_on_exception()) {
    rank_zero_warn(
        "this checkpoint has what the failed batch did to buffers and registered state; return true from "
        "saves_on_exception()");
  }
  expect_mapped_files_unchanged();
  finite.expect_finite(all_weights());
  std::filesystem::path name =
      checkpointer.request(path, how, phase.exception || stop.outcome() == StopReason::interrupted);
  if (how.timing == SaveTiming::now) save_requested();
  return name;
}

void Run::save_requested() {
  if (!checkpointer.has_request()) return;
  const Profiler::Part part(profiler, "checkpoints");
  Checkpointer::Request request = checkpointer.take_request();
  loggers.flush(participants.best_checkpoint());
  finite.expect_finite(all_weights());  // Later hooks may have changed them.
  if (!phase.exception) compare_ranks();

  Checkpoint checkpoint = whole_snapshot();
  const ShardedTensors sharded(group, checkpoint.to_dict());
  checkpointer.gather_ranks(checkpoint);
  if (!checkpointer.apply_resume_point(checkpoint)) warn_of_lost_resume_point();
  weight_swap.save(checkpoint);
  let_hooks_edit(checkpoint, [&] { hooks.call(FULMEN_HOOK(on_save_checkpoint)); });
  model_state.leave_out_base(checkpoint);
  checkpointer.write(std::move(request), std::move(checkpoint), sharded);
}

void Run::let_hooks_edit(Checkpoint& checkpoint, const std::function<void()>& call) {
  checkpoint.edit([&](Value& file) {
    const PhaseGuard editing(phase, Scope::none);
    editing->checkpoint = &file;
    call();
  });
}

Checkpoint Run::whole_snapshot() {
  Checkpoint state = snapshot();
  if (group.rank() == 0) {
    state.identity = identity.all(state.resized);
    state.fingerprint = fingerprint();
  }
  state.folder = checkpointer.log_target().log_dir;
  if (const auto best = participants.best_checkpoint())
    state.best = best->path.lexically_proximate(state.folder);
  if (stage == Stage::fit) optimizers.save(state);
  return state;
}

std::int64_t FinalState::fingerprint(const torch::nn::Module& model) const {
  const Checkpoint kept = Checkpoint::from_dict(checkpoint);
  Value::List watched = {module_state(model), kept.model_state, kept.callbacks};
  for (const RankCheckpoint& rank : kept.resume.ranks) watched.push_back(rank.state);
  return fingerprint_of_tensors(watched);
}

void Run::keep_final_state() {
  Checkpoint state;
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
  checkpointer.gather_ranks(state);
  final_state.lost_resume_point = !checkpointer.apply_resume_point(state);
  weight_swap.save(state);
  state.state_dict = {};
  final_state.checkpoint = state.to_dict();
}

std::filesystem::path Run::save_final_state(const FinalState& kept, std::int64_t fingerprint,
                                            const FitResult& fit, const std::filesystem::path& path,
                                            const SaveOptions& how) {
  if (!kept.fault.empty() && (!how.weights_only || kept.checkpoint.is_none())) {
    throw Error("save_checkpoint: ", kept.fault);
  }
  const bool changed =
      on_any_rank(group, "save_checkpoint", kept.fingerprint(participants.model()) != fingerprint);
  if (changed && !how.weights_only) {
    rank_zero_warn(concat(
        "the weights or the registered state have changed since the fit, as by a test of \"best\", so ", path,
        " does not resume it exactly; save before that, or set weights_only"));
  }
  compare_ranks();
  if (kept.lost_resume_point && !how.weights_only) warn_of_lost_resume_point();
  checkpointer.reopen(fit.log_dir, /*listed=*/!changed);
  Checkpoint checkpoint = Checkpoint::from_dict(kept.checkpoint);
  checkpoint.state_dict = module_state(participants.model());
  if (changed)
    checkpoint.training_weights = checkpoint.resume.weights = {};  // A resume goes on from the model's.
  progress = {.epoch = checkpoint.epoch, .global_step = checkpoint.global_step};
  for (const auto& [name, value] : fit.metrics) metrics.log_between_steps(name, value);
  metrics.close_step();  // The hooks see them.
  const ShardedTensors sharded(group, kept.checkpoint);
  SaveOptions at_once = how;
  at_once.timing = SaveTiming::now;
  std::filesystem::path name = checkpointer.request(path, at_once);
  let_hooks_edit(checkpoint, [&] { hooks.call(FULMEN_HOOK(on_save_checkpoint)); });
  checkpointer.write(checkpointer.take_request(), std::move(checkpoint), sharded);
  on_rank_zero("the end of save_checkpoint", [&] {
    if (const std::optional<std::string> lacking = checkpointer.close()) throw Error(*lacking);
  });
  return name;
}

Checkpoint Run::snapshot() {
  Progress at = progress;
  // A last batch that has begun but not ended is still to come.
  if ((phase.exception || phase.scope == Scope::train_batch) && at.due == Due::batch &&
      loaders.epoch_length() > at.position.batches) {
    at.exhausted = false;
  }
  Checkpoint state;
  state.resume.ranks.resize(1);
  save_progress(at, state);
  model_state.save(state, weight_swap.training_weights());
  participants.save(state, group);
  if (stage != Stage::fit) return state;
  accumulation.save(state);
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
  Checkpoint state = snapshot();
  optimizers.save_rates(state);
  checkpointer.set_resume_point(std::move(state), participants.savers());
}

void Run::restore_before_setup(const LoadedCheckpoint& saved) const {
  restoring(saved, "the run", [&] { participants.load_schemas(saved.schemas); });
}

void Run::restore_after_setup(LoadedCheckpoint& saved) {
  const auto let_edit = [&](const Listener& listener) {
    let_hooks_edit(saved, [&] { hooks.call(FULMEN_HOOK(on_load_checkpoint), listener); });
  };
  participants.take_own_state(saved);
  const Listener& model = participants.listeners().back();
  restoring(saved, "the model", [&] { model_state.restore(saved, [&] { let_edit(model); }); });
  restoring(saved, "the run", [&] {
    for (const Listener& listener : participants.listeners()) {
      if (&listener != &model) let_edit(listener);
      participants.restore(listener, saved);
    }
    if (stage != Stage::fit) return;
    restore_progress(saved, progress);
    if (!saved.resumes_exactly()) return;
    participants.warn_of_unclaimed_state(saved);
    model_state.restore_weights_at_resume_point(saved);
    accumulation.restore(saved);
    loggers.restore(saved);
    stop.restore(saved);
  });
  saved.state_dict = {};  // To make room for the gradients.
  return_freed_memory();
}

void Run::restore_after_fit_start(const LoadedCheckpoint& saved) {
  restoring(saved, "the optimizers", [&] { optimizers.restore(saved); });
}

void Run::restore_after_train_start(const LoadedCheckpoint& saved) {
  rank_zero_info(concat("resuming from ", saved.path, ", at step ", progress.global_step));
  restoring(saved, "the run", [&] {
    learner.restore(saved);
    if (saved.resumes_exactly()) {
      metrics.restore(saved);
      model_state.restore_modes(saved);
      placement.restore(saved);
    }
    progress.position = loaders.resumed_position(saved);
    loaders.restore(saved);
  });
}

}  // namespace fulmen::detail
