#include "trainer/train_step.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/optim/lbfgs.h>
#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "core/random.h"
#include "core/text.h"
#include "optim/optimizer_state.h"
#include "trainer/exchange.h"
#include "trainer/journal.h"
#include "trainer/optimization.h"
#include "trainer/saving.h"

namespace fulmen::detail {
namespace {

/// The model's step. A rank that has no samples stays out, unless the others reach a collective in theirs.
at::Tensor run_training_step(Run& run) {
  const Share& share = *run.now.share;
  at::Tensor loss;
  run.training.communicated = false;
  if (!share.some_rank_is_empty || share.samples > 0 || call_standby(run, false)) {
    run.now.rank_on_standby = share.some_rank_is_empty && share.samples > 0;
    loss = ModelAccess::training_step(run);
    if (run.now.rank_on_standby) call_standby(run, false);
  }
  close_loss_weight(run);
  if (share.samples > 0 && loss.defined()) run.training.loss = loss.detach();
  return loss;
}

/// Turns the group's gradients into those of its mean loss, now that its whole `weight` is known.
void normalize_gradients(Run& run, double weight) {
  torch::optim::Optimizer& optimizer = run.training.optimizers[0];
  if (weight == 0) {
    optimizer.zero_grad();
  } else if (weight != run.training.group.unit) {
    scale_gradients(distinct(parameters_of(optimizer)), run.training.group.unit / weight);
  }
}

/// Leaves the batch's gradients added to those of its group, and averaged if the group is complete.
void forward_and_backward(Run& run, bool completes_group) {
  AccumulationGroup& group = run.training.group;
  const at::Tensor loss = run_training_step(run);
  const double weight = loss.defined() ? run.journal.weight : 0;
  if (loss.defined() && (weight > 0 || loss.requires_grad())) expect_loss(loss, "training_step returned");
  const bool communicated = run.training.communicated;
  if (run.progress.pending_batches == 0) {
    call(run, FULMEN_HOOK(on_before_zero_grad));
    run.training.optimizers[0].zero_grad();
    group = {};
  }
  if (group.unit == 0) {
    // Any unit gives the same result, so ranks do not wait to hear the true one unless float16 needs it.
    const bool exact = run.group.size() == 1 || run.training.scaler;
    group.unit = static_cast<double>(run.progress.accumulate) *
                 (exact ? sum_of_ranks(run.group, "the sum of the weights", weight)
                        : static_cast<double>(run.now.share->total_samples.value_or(0)));
  }
  group.weight += weight;
  if (weight > 0 && uses_closure(run.training.optimizers[0])) group.loss += weight * loss.item<double>();

  // A rank without samples runs the hooks too, as they may hold collectives.
  const bool with_hooks = weight > 0 || run.group.size() > 1;
  if (with_hooks) call(run, FULMEN_HOOK(on_before_backward));
  run.training.communicated = communicated;
  const double total = backward(run, loss.defined() && loss.requires_grad() ? loss : at::Tensor(),
                                weight > 0 ? weight * run.group.size() / group.unit : 0,
                                {.sync = completes_group}, group.weight);
  if (completes_group) normalize_gradients(run, total);
  if (with_hooks) call(run, FULMEN_HOOK(on_after_backward));
}

void step_group(Run& run, bool is_one_batch) {
  torch::optim::Optimizer& optimizer = run.training.optimizers[0];
  const auto recompute = [&] {
    if (!is_one_batch) {
      throw Error(
          class_name(typeid(optimizer)),
          " runs the batch again, but this step has several batches; do not accumulate gradients with it");
    }
    forward_and_backward(run, true);
  };
  const auto loss = [&] {
    const AccumulationGroup& group = run.training.group;
    if (run.group.size() == 1 && is_one_batch && group.weight > 0) return run.training.loss;
    return torch::scalar_tensor(mean_of_ranks(run.group, group.loss, group.weight).value_or(0),
                                torch::kDouble);
  };
  const at::Tensor first_loss = run.training.loss;
  run.progress.pending_batches = 0;
  step_optimizer(run, optimizer, recompute, loss);
  run.training.loss = first_loss;
}

void automatic_step(Run& run) {
  Progress& at = run.progress;
  const bool completes_group = at.pending_batches + 1 >= at.accumulate || at.exhausted;
  forward_and_backward(run, completes_group);
  if (completes_group) {
    step_group(run, at.pending_batches == 0);
  } else {
    ++at.pending_batches;
  }
}

void manual_step(Run& run) {
  const std::int64_t version = weights_version(run);
  run_training_step(run);
  if (run.training.phase == StepPhase::stepped || weights_version(run) == version) return;
  if (run.group.size() > 1 && (!run.training.synced || run.gradients.outdated())) {
    throw Error(
        "training_step changed the weights without ctx.backward, so the ranks would drift apart; use "
        "ctx.backward and ctx.step");
  }
  run.training.phase = StepPhase::stepped;
}

/// Runs `work`, and then `count`. If an exception comes after the optimizer has stepped, that step still
/// counts.
template <class Work, class Count>
void counting(Run& run, const Work& work, const Count& count) {
  const auto finish = [&] {
    Progress& at = run.progress;
    at.stepped = run.training.phase == StepPhase::stepped;
    at.due = Due::step_wrap_up;
    if (at.stepped) {
      ++at.global_step;
      if (run.training.scaler) run.training.scaler->update();
      step_schedulers(run, Interval::step, /*monitored=*/false);
    }
    count();
  };
  try {
    work();
  } catch (...) {
    if (run.training.phase == StepPhase::stepped && run.cast.model.automatic_optimization) finish();
    throw;
  }
  finish();
  if (run.progress.stepped && run.options.broadcast_buffers && run.group.size() > 1) {
    const Profiler::Part part(run.profiler, "communication");
    broadcast_tensors(run.group, "the broadcast of buffers", run.cast.model.buffers());
  }
  run.residence.accelerator().end_of_step(run.residence.device());
  settle(run);
  run.training.phase = StepPhase::none;
}

void mark_batch(Run& run) {
  Training& training = run.training;
  training.batch_start.reset();
  (run.progress.pending_batches == 0 ? training.group_start : training.batch_start) = {
      .progress = run.progress,
      .generator = at::detail::getDefaultCPUGenerator().clone(),
      .tallies = run.journal.training.tallies,
      .totals = run.journal.training.totals.mark()};
  training.phase = StepPhase::forward;
}

}  // namespace

void configure_optimizers(Run& run) {
  const char* outer = std::exchange(run.where, "configure_optimizers");
  const Optimizers& optimizers = run.training.optimizers = run.cast.model.configure_optimizers(run.context);
  for (const ScheduledOptimizer& entry : optimizers) {
    if (!entry.optimizer) throw Error("configure_optimizers gave a null optimizer");
    OptionCheck("configure_optimizers").at_least(1, "frequency", entry.timing.frequency);
    auto& given = run.training.given_groups.emplace_back();
    for (const auto& group : entry.optimizer->param_groups()) given.push_back(group.params());
    drop_repeats(*entry.optimizer);
    if (entry.scheduler) entry.scheduler->attach(*entry.optimizer);
    if (dynamic_cast<torch::optim::LBFGS*>(entry.optimizer.get()) != nullptr &&
        (run.options.accumulate_grad_batches > 1 || run.options.precision == Precision::fp16_mixed)) {
      throw Error(
          "LBFGS runs each batch several times, so it works with neither accumulate_grad_batches nor "
          "fp16_mixed");
    }
  }
  if (!run.cast.model.automatic_optimization) {
    if (run.options.accumulate_grad_batches > 1 || run.options.gradient_clip_val ||
        !run.training.accumulation_plan.empty()) {
      throw Error(
          "Trainer: accumulate_grad_batches and gradient_clip_val are for automatic optimization; "
          "in training_step, call ctx.step less often, or ctx.clip_gradients");
    }
  } else if (optimizers.size() != 1) {
    throw Error("configure_optimizers gave ", optimizers.size(),
                " optimizers; give one, or set automatic_optimization to false");
  }
  if (run.options.precision == Precision::fp16_mixed) run.training.scaler.emplace();
  broadcast_tensors(run.group, "the broadcast of the optimizers' own tensors",
                    unowned_parameters(optimizers, run.cast.model));
  run.where = outer;
}

void train_batch(Run& run, const Share& share) {
  Progress& at = run.progress;
  const torch::AutoGradMode with_gradients(true);
  const Moment batch(run, Scope::train_batch);
  batch->share = &share;
  batch->batch_idx = at.position.batches;
  mark_batch(run);
  open_loss_weight(run);
  run.training.loss.reset();
  run.training.total_weight.reset();
  run.journal.step_row = {};

  call(run, FULMEN_HOOK(on_train_batch_start));
  counting(
      run, [&] { run.cast.model.automatic_optimization ? automatic_step(run) : manual_step(run); },
      [&] {
        ++at.total_batches;
        at.position = position_after(at.position, share);
        if (at.exhausted) step_schedulers(run, Interval::epoch, /*monitored=*/false);
      });
  report_strays(run);
  if (at.stepped) notify(run, FULMEN_HOOK(on_step_end), Audience::ordinary);
  notify(run, FULMEN_HOOK(on_train_batch_end));
  if (at.stepped) notify(run, FULMEN_HOOK(on_step_end), Audience::monitors);
  take_requested_checkpoint(run);
}

void flush_gradients(Run& run, const std::function<void()>& before_hooks) {
  if (run.progress.pending_batches == 0) {
    run.progress.stepped = false;
    before_hooks();
    return;
  }
  const Share nothing{.batch = {}, .samples = 1};
  const Moment step(run, Scope::train_batch);
  step->share = &nothing;
  step->batch_idx = run.progress.position.batches - 1;
  if (run.journal.weight == 0) run.training.loss.reset();
  run.journal.weight = 1;
  counting(
      run,
      [&] {
        normalize_gradients(run, backward(run, {}, 0, {}, run.training.group.weight));
        step_group(run, false);
      },
      before_hooks);
  notify(run, FULMEN_HOOK(on_step_end), Audience::ordinary);
  call(run, FULMEN_HOOK(on_step_end), Audience::monitors);
}

void rewind_failed_batch(Run& run) {
  Training& training = run.training;
  const bool automatic = run.cast.model.automatic_optimization;
  StepPhase phase = std::exchange(training.phase, StepPhase::none);
  if (phase == StepPhase::stepped && run.progress.due != Due::step_wrap_up) phase = StepPhase::backward;
  const std::optional<BatchMark>& latest = training.batch_start ? training.batch_start : training.group_start;
  const std::int64_t batch =
      phase != StepPhase::none && latest ? latest->progress.total_batches : run.progress.total_batches;
  const bool in_group = phase != StepPhase::none || run.progress.pending_batches > 0;
  const std::int64_t group = !in_group              ? batch
                             : training.group_start ? training.group_start->progress.total_batches
                                                    : -1;

  // The file will have rank 0's weights. Gradients that any rank has begun to add to cannot be taken back.
  using StepPlace = std::tuple<StepPhase, std::int64_t, std::int64_t>;
  const Value own = to_value(StepPlace(phase, batch, group));
  const auto all = from_value<std::vector<StepPlace>>(
      run.group.healthy() ? share_values(run.group, "save_checkpoint after a failure", own)
                          : Value::List{own});
  const auto [first_phase, first_batch, first_group] = all.front();
  if (first_phase == StepPhase::stepped) return;
  const bool spoilt =
      std::get<StepPhase>(std::ranges::max(all)) >= StepPhase::backward || !run.group.healthy();
  const std::int64_t target = spoilt ? first_group : first_batch;
  if (target < 0)
    throw Error("cannot save: the gradients of this step are spoilt, and its first batch is gone");
  if (!automatic && first_phase >= StepPhase::backward) {
    rank_zero_warn("the failed training_step had changed gradients or weights, which a resume will do again");
  }
  for (const std::optional<BatchMark>& mark : {training.group_start, training.batch_start}) {
    if (!mark || mark->progress.total_batches != target) continue;
    run.progress = mark->progress;
    set_global_random_state(mark->generator.get_state());
    run.journal.training.tallies = mark->tallies;
    run.journal.training.totals.rewind(mark->totals);
  }
}

void step_schedulers(Run& run, Interval interval, bool monitored) {
  if (!run.cast.model.automatic_optimization) return;
  const std::int64_t count = interval == Interval::step ? run.progress.global_step : run.progress.epoch + 1;
  for (std::size_t index = 0; const auto& [optimizer, scheduler, timing] : run.training.optimizers) {
    const std::size_t own = index++;
    if (!scheduler || timing.interval.value_or(scheduler->default_interval()) != interval) continue;
    if ((scheduler->monitor() != nullptr) != monitored || count % timing.frequency != 0) continue;
    if (!scheduler->needs_score()) {
      scheduler->step();
      continue;
    }
    // Each value counts once.
    const std::string& name = scheduler->monitor()->name();
    const std::optional<Measurement> score = latest_measurement(run, name);
    std::int64_t& observed = run.training.observed.try_emplace(own, -1).first->second;
    if (score ? std::exchange(observed, score->batches) != score->batches
              : !run.context.awaits_validation_for(name)) {
      scheduler->step(run.journal.board.callback_metrics());
    }
  }
}

}  // namespace fulmen::detail
