#include <c10/core/InferenceMode.h>

#include <fulmen/trainer/stepper.h>

#include "base/core/messages.h"
#include "distributed/launch/signals.h"
#include "train/loop/eval_loop.h"
#include "train/loop/fit_loop.h"
#include "train/loop/prediction.h"
#include "train/loop/split_step.h"
#include "train/loop/trainer_state.h"

namespace fulmen {

using detail::Scope;

struct StepperBase::State {
  State(detail::TrainerState& owner, ModelBase& model, const RunOptions& options)
      : trainer(owner),
        busy(owner),
        run({Stage::fit, owner.options, owner.participants(model, nullptr), {}, options, /*is_stepper=*/true},
            owner.plan, owner.group()),
        catcher(detail::signals_to_catch(owner.options)) {}

  void expect_running() const {
    if (failed) throw Error("this stepper's fit has ended with an exception; make another");
  }

  /// Hold this during a call that communicates. Between such calls, a communicator's ranks are the program's
  /// own: the death of one does not end the others, and is an error at their next call.
  auto enter_call() {
    if (trainer.own_job) {
      detail::set_process_rank(run.group.rank());
      run.group.set_in_call(true);
    }
    return c10::make_scope_exit([this] {
      if (trainer.own_job) run.group.set_in_call(false);
    });
  }

  /// Runs `work`. An exception ends the fit, as it would in `Trainer::fit`.
  template <class Work>
  auto guarded(const Work& work) {
    expect_running();
    held_evaluation.reset();
    const auto call = enter_call();
    try {
      const detail::Run::ThreadScope scope = run.enter();
      const detail::PhaseGuard training(run.phase, Scope::train_epoch);
      return work();
    } catch (...) {
      failed = true;
      run.fail(std::current_exception());
      run.group.set_in_call(false);
      throw;
    }
  }

  void find_checkpoint() {
    run.phase.scope = Scope::none;
    waiting = run.find_checkpoint(trainer.last_fit);
  }

  void begin() {
    run.phase.scope = Scope::none;
    const detail::LoadedCheckpoint saved = run.open(std::exchange(waiting, std::nullopt).value());
    loop.begin_fit(saved);
    run.phase.scope = Scope::train_epoch;
    loop.begin_training(saved);
    loop.wrap_up_step();
    loop.wrap_up_epoch();
  }

  /// Does what is due before a batch.
  void open_epoch() {
    loop.begin_epoch();
    loop.wrap_up_step();
  }

  /// Returns why it has refused the batch, if it has.
  std::optional<std::string> take_batch(const detail::RankBatch& batch, const detail::LossOf& loss_of) {
    try {
      loop.take_batch(batch, loss_of);
      return std::nullopt;
    } catch (const StepRefused& refusal) {
      run.activity = {};
      run.metrics.discard_step();
      run.step_rewind.rewind(run.participants.model().automatic_optimization);
      return refusal.what();
    }
  }

  std::optional<std::string> step(const detail::AnyBatch& batch) {
    open_epoch();
    run.transfer(batch);
    return take_batch(detail::counted_batch(batch, run.progress.older_defaults),
                      detail::loss_of_training_step);
  }

  /// Runs `work` with the model as a prediction has it.
  template <class Work>
  auto predicting(const Work& work) {
    expect_running();
    if (run.phase.scope != Scope::none) {
      throw Error("a stepper cannot predict from ", run.activity.name(), "; call it between steps");
    }
    const detail::Run::ThreadScope scope = run.enter();
    std::optional<detail::EvaluationScope> own;
    if (!held_evaluation) own.emplace(run);
    return work();
  }

  EvalResult validate(const std::vector<detail::SourcePtr>& sources) {
    run.loaders.open(nullptr, sources);
    if (run.loaders.evaluation().empty()) return {};
    run.sync_step();  // What the loop has logged is there for the validation's hooks.
    Metrics metrics = detail::evaluate(run).value_or(Metrics());
    run.sync_step();
    return {.metrics = std::move(metrics), .outputs = run.metrics.outputs()};
  }

  void end_epoch() {
    open_epoch();
    loop.run_out_of_data();
    loop.wrap_up_step();
    loop.end_epoch();
    loop.wrap_up_epoch();
  }

  detail::Outcome finish() {
    run.sync_step();
    if (!run.stop.interrupted() && run.progress.due != detail::Due::epoch_start) {
      loop.wrap_up_step();
      flush_gradients(run, [] {});
      loop.wrap_up_step();
      run.mark_resume_point();
      loop.end_epoch();
      loop.wrap_up_epoch();
    }
    loop.end_training(run.stop.reason().value_or(StopReason::should_stop));
    run.phase.scope = Scope::none;
    run.run_hook(FULMEN_HOOK(on_fit_end));
    return {.result = run.close(), .signal = run.stop.signal(), .final_state = std::move(run.final_state)};
  }

  detail::TrainerState& trainer;
  detail::Busy busy;
  detail::Run run;
  detail::FitLoop loop{run};
  detail::SignalCatcher catcher;
  /// What the fit will begin from, while its model awaits data.
  std::optional<detail::LoadedCheckpoint> waiting;
  std::optional<detail::SplitStep> split_step;
  std::optional<detail::EvaluationScope> held_evaluation;
  bool failed = false;
};

StepperBase::StepperBase(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options) {
  if (trainer.plan.start == detail::JobPlan::Start::fork) {
    throw Error("a stepper runs in the process that owns the loop, which ddp_spawn's ranks do not; use ddp");
  }
  state_ = std::make_unique<State>(trainer, model, options);
  trainer.finished_fit.reset();
  state_->guarded([&] { state_->find_checkpoint(); });
  const auto* lazy = dynamic_cast<const detail::LazyModel*>(&model);
  if (lazy == nullptr || !lazy->awaits_data()) state_->guarded([&] { state_->begin(); });
}

bool StepperBase::has_ended() const {
  return !state_ || state_->failed;
}

bool StepperBase::has_begun() const {
  return !state().waiting;
}

void StepperBase::begin(const std::function<void(Context&)>& show_data) {
  try {
    const auto call = state().enter_call();
    show_data(context());
  } catch (const JobError&) {
    state_->guarded([] { throw; });
  }
  state_->guarded([&] { state_->begin(); });
}

StepperBase::StepperBase(StepperBase&& other) noexcept = default;
StepperBase& StepperBase::operator=(StepperBase&& other) noexcept = default;
StepperBase::~StepperBase() = default;

StepperBase::State& StepperBase::state() const {
  if (!state_) throw Error("this stepper has finished; make another");
  return *state_;
}

bool StepperBase::should_stop() const {
  return !state_ || state_->run.stop.reason().has_value();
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

at::Tensor StepperBase::end_step(const std::optional<std::string>& refusal) {
  if (refusal) throw StepRefused(*refusal);
  state_->split_step.reset();
  at::Tensor loss = state_->run.learner.loss();
  // A signal takes effect here, unless the program has a handler, in which case `should_stop` tells of it.
  detail::StopRule& stop = state_->run.stop;
  if (stop.interrupted() && state_->catcher.replaced_default(stop.signal())) finish();
  return loss;
}

at::Tensor StepperBase::step_any(detail::AnyBatch batch) {
  return end_step(state().guarded([&] { return state_->step(batch); }));
}

Outputs StepperBase::forward_any(const detail::AnyBatch& batch) {
  state().expect_running();
  detail::SplitStep::expect_possible(state_->run);
  return state_->guarded([&] {
    state_->open_epoch();
    return state_->split_step.emplace(state_->run, batch).outputs();
  });
}

void StepperBase::backward(const Outputs& dy) {
  state().expect_running();
  const std::optional<detail::SplitStep>& step = state_->split_step;
  if (!step) throw Error("no forward has come since the last step; call that first");
  const detail::LossOf loss_of = step->loss_for(dy);
  end_step(state_->guarded([&] {
    state_->open_epoch();
    return state_->take_batch(step->batch(), loss_of);
  }));
}

EvalResult StepperBase::validate_any(const std::vector<detail::SourcePtr>& sources) {
  return state().guarded([&] { return state_->validate(sources); });
}

Outputs StepperBase::predict_any(const detail::AnyBatch& batch, detail::Prediction kind) {
  return state().predicting([&] { return detail::predict_batch(state_->run, batch, kind); });
}

std::vector<at::Tensor> StepperBase::input_gradient_any(const detail::AnyBatch& batch, const Outputs& dy) {
  return state().predicting([&] { return detail::input_gradients(state_->run, batch, dy); });
}

std::vector<at::Tensor> StepperBase::jacobian_any(const detail::AnyBatch& batch, const std::string& output) {
  return state().predicting([&] { return detail::input_jacobians(state_->run, batch, output); });
}

void StepperBase::hold_evaluation() {
  if (state().held_evaluation) return;
  state_->held_evaluation.emplace(state_->run);
  detail::enter_evaluation_mode(state_->run);
}

void StepperBase::run_inference(c10::function_ref<void()> work) const {
  const detail::Run& run = state_->run;
  const detail::Run::ThreadScope scope = run.enter();
  // For smaller blocks, threads would spend their time at the cache's lock.
  const detail::BlockCache::Use memory(run.blocks, /*least_bytes=*/128U << 10U);
  const c10::InferenceMode inference;
  const detail::Autocast autocast(run.options.precision, run.placement.device().type(), true);
  work();
}

void StepperBase::log(const std::string& name, double value) {
  state().expect_running();
  if (name.empty()) throw Error("log: the name is empty");
  state_->run.metrics.log_between_steps(name, value);
}

void StepperBase::end_epoch() {
  state().guarded([&] { state_->end_epoch(); });
}

std::filesystem::path StepperBase::save_checkpoint(const std::filesystem::path& path,
                                                   const SaveOptions& options) {
  state().held_evaluation.reset();
  const auto call = state_->enter_call();
  const detail::Run::ThreadScope scope = state_->run.enter();
  std::filesystem::path written = context().save_checkpoint(path, options);
  state_->run.save_requested();
  return written;
}

FitResult StepperBase::finish() {
  detail::Outcome outcome = state().guarded([&] { return state_->finish(); });
  detail::TrainerState& trainer = state_->trainer;
  const detail::Participants participants = state_->run.participants;
  state_.reset();
  trainer.conclude(Stage::fit, participants, outcome);
  return outcome.result;
}

}  // namespace fulmen
