#include "trainer/train_step.h"

#include <torch/optim/lbfgs.h>
#include <torch/utils.h>

#include "optim/optimizer_state.h"
#include "trainer/exchange.h"
#include "trainer/optimization.h"

namespace fulmen::detail {
namespace {

/// The model's step. A rank that has no samples stays out, unless the others reach a collective in theirs.
at::Tensor run_training_step(Run& run) {
  const Share& share = *run.now.share;
  if (share.some_rank_is_empty && share.samples == 0 && !call_standby(run, false)) return {};
  run.now.rank_on_standby = share.some_rank_is_empty && share.samples > 0;
  at::Tensor loss = ModelAccess::training_step(run);
  if (run.now.rank_on_standby) call_standby(run, false);
  if (share.samples > 0 && loss.defined()) run.training.loss = loss.detach();
  return loss;
}

/// Leaves the batch's gradients added to those of its group, and averaged if the group is complete.
void forward_and_backward(Run& run, bool completes_group) {
  const at::Tensor loss = run_training_step(run);
  if (loss.defined()) expect_loss(loss, "training_step returned");
  if (run.progress.pending_batches == 0) {
    call(run, FULMEN_HOOK(on_before_zero_grad));
    run.training.optimizers[0].zero_grad();
  }
  // A rank without samples runs the hooks too, as they may hold collectives.
  if (!loss.defined() && run.group.size() == 1) return;
  backward(run, loss, 1.0 / static_cast<double>(run.progress.accumulate), {.sync = completes_group});
}

void prepare_step(Run& run) {
  torch::optim::Optimizer& optimizer = run.training.optimizers[0];
  unscale_gradients(run, optimizer);
  call(run, FULMEN_HOOK(on_before_optimizer_step));
  if (const auto limit = run.options.gradient_clip_val) {
    clip_gradients(run, optimizer, *limit, run.options.gradient_clip_algorithm);
  }
}

/// Returns whether the optimizer stepped.
bool automatic_step(Run& run) {
  Progress& at = run.progress;
  const bool completes_group = at.pending_batches + 1 >= at.accumulate || at.exhausted;
  forward_and_backward(run, completes_group);
  if (!completes_group) {
    ++at.pending_batches;
    return false;
  }
  at.pending_batches = 0;
  prepare_step(run);

  // LBFGS asks for the loss several times. The first time, it gets the one that was just computed.
  const at::Tensor first_loss = run.training.loss;
  step_optimizer(run, run.training.optimizers[0], [&run, fresh = true]() mutable {
    if (!std::exchange(fresh, false)) {
      const Moment again(run, Scope::train_batch);
      again->muted = true;
      forward_and_backward(run, true);
      prepare_step(run);
    }
    return run.training.loss;
  });
  run.training.loss = first_loss;
  return true;
}

std::int64_t weights_version(const Run& run) {
  std::int64_t version = 0;
  for (const ScheduledOptimizer& entry : run.training.optimizers) {
    for (const at::Tensor& parameter : parameters_of(*entry.optimizer)) version += parameter._version();
  }
  return version;
}

bool manual_step(Run& run) {
  const std::int64_t version = weights_version(run);
  run.training.stepped = false;
  run_training_step(run);
  const bool stepped = run.training.stepped || weights_version(run) != version;
  if (stepped && !run.training.stepped && run.group.size() > 1 &&
      (!run.training.synced || run.gradients.outdated())) {
    throw Error(
        "training_step changed the weights without ctx.backward, so the ranks would drift apart; use "
        "ctx.backward and ctx.step");
  }
  return stepped;
}

void count_step(Run& run) {
  ++run.progress.global_step;
  if (run.training.scaler) run.training.scaler->update();
  if (run.options.broadcast_buffers && run.group.size() > 1) {
    const Profiler::Part part(run.profiler, "communication");
    broadcast_tensors(run.group, "the broadcast of buffers", run.cast.model.buffers());
  }
  step_schedulers(run, Interval::step, /*monitored=*/false);
}

}  // namespace

void configure_optimizers(Run& run) {
  const char* outer = std::exchange(run.where, "configure_optimizers");
  const Optimizers& optimizers = run.training.optimizers = run.cast.model.configure_optimizers(run.context);
  for (const ScheduledOptimizer& entry : optimizers) {
    if (!entry.optimizer) throw Error("configure_optimizers gave a null optimizer");
    OptionCheck("configure_optimizers").at_least(1, "frequency", entry.timing.frequency);
    if (entry.scheduler) entry.scheduler->attach(*entry.optimizer);
    if (dynamic_cast<torch::optim::LBFGS*>(entry.optimizer.get()) != nullptr &&
        (run.options.accumulate_grad_batches > 1 || run.options.precision == Precision::fp16_mixed)) {
      throw Error(
          "LBFGS runs each batch several times, so it works with neither accumulate_grad_batches nor "
          "fp16_mixed");
    }
  }
  if (!run.cast.model.automatic_optimization) {
    if (run.options.accumulate_grad_batches > 1 || run.options.gradient_clip_val) {
      throw Error(
          "Trainer: accumulate_grad_batches and gradient_clip_val are for automatic optimization; "
          "in training_step, call ctx.step less often, or ctx.clip_gradients");
    }
  } else if (optimizers.size() != 1) {
    throw Error("configure_optimizers gave ", optimizers.size(),
                " optimizers; give one, or set automatic_optimization to false");
  }
  if (run.options.precision == Precision::fp16_mixed) run.training.scaler.emplace();
  run.where = outer;
}

void train_batch(Run& run, const Share& share) {
  Progress& at = run.progress;
  const torch::AutoGradMode with_gradients(true);
  const Moment batch(run, Scope::train_batch);
  batch->share = &share;
  batch->batch_idx = at.position.batches;
  const std::int64_t total = share.total_samples.value_or(0);
  run.training.weight =
      total == 0 ? 1 : static_cast<double>(share.samples * run.group.size()) / static_cast<double>(total);
  run.training.loss.reset();
  run.journal.step_row = {};

  call(run, FULMEN_HOOK(on_train_batch_start));
  at.stepped = run.cast.model.automatic_optimization ? automatic_step(run) : manual_step(run);
  ++at.total_batches;
  at.position = {.batches = at.position.batches + 1, .samples = at.position.samples + total};
  if (at.stepped) count_step(run);
  if (at.exhausted) step_schedulers(run, Interval::epoch, /*monitored=*/false);
  run.residence.accelerator().end_of_step(run.residence.device());

  at.due = Due::step_wrap_up;
  settle(run);
  call(run, FULMEN_HOOK(on_train_batch_end));
}

void flush_gradients(Run& run) {
  run.progress.stepped = std::exchange(run.progress.pending_batches, 0) > 0;
  if (!run.progress.stepped) return;
  const Share nothing{.batch = {}, .samples = 1};
  const Moment step(run, Scope::train_batch);
  step->share = &nothing;
  average_gradients(run, [] {});
  prepare_step(run);
  step_optimizer(run, run.training.optimizers[0], {});
  count_step(run);
}

void step_schedulers(Run& run, Interval interval, bool monitored) {
  if (!run.cast.model.automatic_optimization) return;
  const std::int64_t count =
      interval == Interval::step ? run.progress.position.batches : run.progress.epoch + 1;
  for (const auto& [optimizer, scheduler, timing] : run.training.optimizers) {
    if (!scheduler || timing.interval.value_or(scheduler->default_interval()) != interval) continue;
    if ((scheduler->monitor() != nullptr) != monitored || count % timing.frequency != 0) continue;
    monitored ? scheduler->step(run.journal.board.callback_metrics()) : scheduler->step();
  }
}

}  // namespace fulmen::detail
