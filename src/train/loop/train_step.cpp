#include "train/loop/train_step.h"

#include <torch/utils.h>

#include "base/core/scope.h"
#include "distributed/comm/values.h"

namespace fulmen::detail {
namespace {

Learner::WeightedLoss forward(Run& run, const LossOf& loss_of) {
  at::Tensor loss;
  call_training_step(run, [&] { loss = loss_of(run); });
  run.fix_loss_weight(run.group.size() > 1 || run.accumulation.group_size() > 1);
  if (run.participants.model().automatic_optimization) check_loss(run, loss);
  return {.loss = loss, .weight = run.metrics.loss_weight(), .is_given = !run.metrics.has_default_weight()};
}

/// Runs `work`, counts the optimizer step that it may have taken, and runs `count`. If an exception comes
/// after the step, that still counts.
template <class Work, class Count>
void step_and_count(Run& run, const Work& work, const Count& count) {
  const auto finish = [&] {
    run.progress.stepped = run.learner.has_stepped();
    run.progress.due = Due::step_wrap_up;
    if (run.progress.stepped) {
      ++run.progress.global_step;
      run.learner.count_step();
    }
    count();
  };
  try {
    work();
  } catch (...) {
    if (run.learner.has_stepped() && run.participants.model().automatic_optimization) finish();
    throw;
  }
  finish();
  if (run.progress.stepped) run.share_buffers();
  run.placement.accelerator().end_of_step(run.placement.device());
  run.sync_step();
  run.learner.end_batch();
}

}  // namespace

at::Tensor loss_of_training_step(Run& run) {
  return ModelAccess::training_step(run.participants.model(), run.context);
}

void call_training_step(Run& run, const std::function<void()>& work) {
  const RankBatch& batch = *run.phase.batch;
  if (batch.some_rank_is_empty && batch.samples == 0 && !run.wake_standby_ranks(false)) return;
  run.phase.rank_on_standby = batch.some_rank_is_empty && batch.samples > 0;
  run.call_step("training_step", [&] {
    const Profiler::Part part(run.profiler, "forward");
    const RunningStep* step = run.group.size() > 1 ? &run.step_for_layers : nullptr;
    const auto leave = set_for_scope(running_step, step);
    work();
  });
  if (run.phase.rank_on_standby) run.wake_standby_ranks(false);
}

void check_loss(Run& run, const at::Tensor& loss) {
  if (run.learner.recomputing()) return;  // A line search may overshoot.
  std::optional<std::string> fault = run.metrics.loss_weight() > 0 ? run.finite.fault_of(loss) : std::nullopt;
  // A stepper's fit can go on, as long as no rank has begun a backward pass.
  const bool is_automatic = run.participants.model().automatic_optimization;
  const bool may_go_on =
      run.is_stepper && (is_automatic || (run.group.size() == 1 && !run.learner.has_run_backward()));
  if (!fault && may_go_on && run.options.check_finite && run.buffer_copies &&
      run.buffer_copies->has_spoilt_one())
    fault = concat("a buffer overflows in step ", run.progress.global_step + 1,
                   "; look for a huge value in the data");
  if (may_go_on && run.options.check_finite
          ? !on_any_rank(run.group, "the check of the loss", fault.has_value())
          : !fault)
    return;

  run.finite.expect_finite(run.participants.model().named_parameters());  // An earlier step may be the cause.
  if (!may_go_on) throw Error(fault.value_or(""));
  for (const Value& theirs : gather_from_ranks(run.group, "the check of the loss", to_value(fault))) {
    if (!theirs.is_none())
      throw StepRefused("this step is refused, and the fit goes on: ", theirs.as_string());
  }
}

void train_batch(Run& run, const RankBatch& batch, const LossOf& loss_of) {
  Progress& at = run.progress;
  const torch::AutoGradMode with_gradients(true);
  const PhaseGuard phase(run.phase, Scope::train_batch);
  phase->batch = &batch;
  phase->batch_idx = at.position.batches;
  std::vector<std::function<void()>> undo;
  if (run.buffer_copies) undo.push_back(run.buffer_copies->undo_point());
  if (run.participants.saves_on_exception()) undo.push_back(run.participants.undo_point());
  run.step_rewind.mark(std::move(undo));
  run.learner.begin_batch(batch);
  run.metrics.open_loss_weight(batch.samples);
  run.metrics.clear_step_row();

  run.run_hook(FULMEN_HOOK(on_train_batch_start));
  step_and_count(
      run, [&] { run.learner.train([&] { return forward(run, loss_of); }); },
      [&] {
        ++at.total_batches;
        at.position = position_after(at.position, batch);
        if (at.exhausted) run.optimizers.count(Interval::epoch);
      });
  if (at.stepped) run.hooks.call(FULMEN_HOOK(on_step_end), Audience::ordinary);
  run.hooks.call(FULMEN_HOOK(on_train_batch_end));
  if (at.stepped) run.hooks.call(FULMEN_HOOK(on_step_end), Audience::monitors);
  // What these hooks have recorded must not join the next step, whose program would then vary with them.
  run.placement.accelerator().end_of_step(run.placement.device());
  if (at.total_batches == 1) run.compare_ranks();  // What drifts in every step shows at once.
  run.save_requested();
}

void flush_gradients(Run& run, const std::function<void()>& before_hooks) {
  if (run.accumulation.pending() == 0) {
    run.progress.stepped = false;
    before_hooks();
    return;
  }
  const RankBatch stand_in{.batch = {}, .samples = 1};
  const PhaseGuard phase(run.phase, Scope::train_batch);
  phase->batch = &stand_in;
  phase->batch_idx = run.progress.position.batches - 1;
  run.metrics.set_loss_weight(1);
  step_and_count(run, [&] { run.learner.flush(); }, before_hooks);
  run.hooks.call(FULMEN_HOOK(on_step_end), Audience::ordinary);
  run.run_hook(FULMEN_HOOK(on_step_end), Audience::monitors);
}

}  // namespace fulmen::detail
