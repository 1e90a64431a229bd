#include <fulmen/trainer/stepper.h>

#include "launch/signals.h"
#include "trainer/eval_loop.h"
#include "trainer/exchange.h"
#include "trainer/feeds.h"
#include "trainer/fit_loop.h"
#include "trainer/saving.h"
#include "trainer/stop_rule.h"
#include "trainer/train_step.h"
#include "trainer/trainer_state.h"

namespace fulmen {

using detail::Due;
using detail::Run;

struct StepperBase::State {
  State(detail::TrainerState& owner, ModelBase& model, const RunOptions& options)
      : trainer(owner),
        busy(owner),
        run(owner.options, owner.plan, owner.group(), Stage::fit, owner.cast(model, {}), {}, options),
        catcher(detail::signals_to_catch(owner.options)) {}

  /// Runs `work`. An exception ends the fit, as it would in `Trainer::fit`.
  template <class Work>
  auto guarded(const Work& work) {
    if (failed) throw Error("this stepper's fit has ended with an exception; make another");
    try {
      const detail::Moment training(run, detail::Scope::train_epoch);
      return work();
    } catch (...) {
      failed = true;
      fail_session(run, std::current_exception());
      run.group.set_in_call(false);
      throw;
    }
  }

  /// Does what a resume may have left due, so that a batch or a validation can follow.
  void open_epoch() {
    begin_epoch(run);
    wrap_up_step(run);
  }

  detail::TrainerState& trainer;
  detail::Busy busy;
  Run run;
  detail::SignalCatcher catcher;
  bool failed = false;
};

StepperBase::StepperBase(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options) {
  if (trainer.plan.start == detail::JobPlan::Start::fork) {
    throw Error("a stepper runs in the process that owns the loop, which ddp_spawn's ranks do not; use ddp");
  }
  state_ = std::make_unique<State>(trainer, model, options);
  state_->guarded([&run = state_->run, &trainer] {
    run.now.scope = detail::Scope::none;
    const detail::Start start = open_session(run, trainer.last_fit);
    begin_fit(run, start);
    run.now.scope = detail::Scope::train_epoch;
    begin_training(run, start);
    wrap_up_epoch(run);
  });
}

StepperBase::StepperBase(StepperBase&& other) noexcept = default;
StepperBase& StepperBase::operator=(StepperBase&& other) noexcept = default;
StepperBase::~StepperBase() = default;

StepperBase::State& StepperBase::state() const {
  if (!state_) throw Error("this stepper has finished; make another");
  return *state_;
}

bool StepperBase::should_stop() const {
  return !state_ || reason_to_stop(state_->run).has_value();
}

std::int64_t StepperBase::global_step() const {
  return context().global_step();
}

const Metrics& StepperBase::callback_metrics() const {
  return context().callback_metrics();
}

Context& StepperBase::context() const {
  return state().run.context;
}

at::Tensor StepperBase::step_any(detail::AnyBatch batch) {
  Run& run = state().run;
  at::Tensor loss = state_->guarded([&] {
    state_->open_epoch();
    bring_to_device(run, batch);
    std::optional<detail::Share> share = detail::Share{.batch = batch, .samples = batch.guess_size()};
    agree_on_batch(run, share);
    train_batch(run, *share);
    wrap_up_step(run);
    return run.training.loss;
  });
  // A signal takes effect here, unless the program has a handler, in which case `should_stop` tells of it.
  if (reason_to_stop(run) == StopReason::interrupted && state_->catcher.replaced_default(run.stop.signal)) {
    finish();
  }
  return loss;
}

EvalResult StepperBase::validate_any(const std::vector<detail::SourcePtr>& sources) {
  Run& run = state().run;
  return state_->guarded([&]() -> EvalResult {
    run.eval_feeds = evaluation_feeds(run, sources);
    if (run.eval_feeds.empty()) return {};
    Metrics metrics = detail::evaluate(run).value_or(Metrics());
    settle(run);
    return {.metrics = std::move(metrics), .outputs = run.journal.outputs};
  });
}

void StepperBase::end_epoch() {
  Run& run = state().run;
  state_->guarded([&] {
    state_->open_epoch();
    run_out_of_data(run);
    wrap_up_step(run);
    detail::end_epoch(run);
    wrap_up_epoch(run);
  });
}

std::filesystem::path StepperBase::save_checkpoint(const std::filesystem::path& path,
                                                   const SaveOptions& options) {
  Run& run = state().run;
  std::filesystem::path written = run.context.save_checkpoint(path, options);
  take_requested_checkpoint(run);
  return written;
}

FitResult StepperBase::finish() {
  Run& run = state().run;
  const FitResult result = state_->guarded([&] {
    settle(run);
    if (reason_to_stop(run) != StopReason::interrupted && run.progress.due != Due::epoch_start) {
      wrap_up_step(run);
      flush_gradients(run, [] {});
      wrap_up_step(run);
      mark_cut(run);
      detail::end_epoch(run);
      wrap_up_epoch(run);
    }
    end_training(run, reason_to_stop(run).value_or(StopReason::should_stop));
    run.now.scope = detail::Scope::none;
    call(run, FULMEN_HOOK(on_fit_end));
    return close_session(run);
  });
  detail::TrainerState& trainer = state_->trainer;
  const int signal = run.stop.signal;
  state_.reset();
  trainer.conclude(Stage::fit, result, signal);
  return result;
}

}  // namespace fulmen
