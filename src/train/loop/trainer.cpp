#include <algorithm>

#include "base/core/messages.h"
#include "base/core/random.h"
#include "distributed/comm/job.h"
#include "distributed/launch/advice.h"
#include "distributed/launch/signals.h"
#include "train/loop/checked_options.h"
#include "train/loop/eval_loop.h"
#include "train/loop/fit_loop.h"
#include "train/loop/trainer_state.h"

namespace fulmen {
namespace detail {
namespace {

/// One rank's part in a call.
Outcome run_call(Run& run, const FitResult& last_fit) {
  try {
    const Run::ThreadScope scope = run.enter();
    if (run.stage == Stage::fit) {
      FitLoop(run).fit(run.open(run.find_checkpoint(last_fit)));
    } else {
      run.open(run.find_checkpoint(last_fit));
      run.open_loaders();
      if (run.group.rank() == 0 && run.stage != Stage::predict)
        run.loggers.open(run.checkpointer.log_target(), {});
      if (!run.loaders.evaluation().empty()) evaluate(run);
    }
    return {.result = run.close(), .signal = run.stop.signal(), .final_state = std::move(run.final_state)};
  } catch (...) {
    run.fail(std::current_exception());
    throw;
  }
}

template <class Base>
std::vector<Base*> with_defaults(const std::vector<std::shared_ptr<Base>>& own,
                                 const std::vector<Default<Base>>& defaults) {
  std::vector<Base*> all;
  all.reserve(own.size() + defaults.size());
  for (const auto& one : own) all.push_back(one.get());
  for (const Default<Base>& standard : defaults) {
    if (std::ranges::none_of(own, [&](const auto& one) { return standard.stands_in(*one); })) {
      all.push_back(standard.made.get());
    }
  }
  return all;
}

TrainerOptions options_for(Stage stage, TrainerOptions options) {
  if (stage == Stage::fit && !options.max_epochs && !options.max_steps && !options.max_time) {
    rank_zero_warn("max_epochs is not set, so it is 1000; set it to -1 to train without a limit");
    options.max_epochs = 1000;
  }
  return options;
}

}  // namespace

TrainerState::TrainerState(TrainerOptions given)
    : options(resolve_options(std::move(given))),
      own_job(options.communicator
                  ? CommunicatorJob::join(*options.communicator, job_request(options), job_settings(options))
                  : nullptr),
      plan(own_job ? own_job->plan() : plan_job(job_request(options))),
      standard_callbacks(default_callbacks(options)),
      standard_loggers(default_loggers(options)) {
  if (plan.start == JobPlan::Start::attach) set_process_rank(plan.place.rank);
  if (!plan.note.empty() && plan.place.rank == 0) rank_zero_info(plan.note);
  if (plan.place.rank == 0) advise_on_launch(options.handle_signals ? options.requeue_signal : 0);
  if (plan.start != JobPlan::Start::fork) options.accelerator.resolve();  // To fail early.
}

Group& TrainerState::group() {
  if (plan.start == JobPlan::Start::alone || plan.start == JobPlan::Start::fork) return alone;
  set_process_rank(plan.place.rank);
  return own_job ? own_job->group() : ddp_group(plan, job_settings(options));
}

Participants TrainerState::participants(ModelBase& model, Hooks* data_module) const {
  std::vector<Callback*> all = with_defaults(callbacks, standard_callbacks);
  if (options.fast_dev_run == 0) return {model, data_module, all, with_defaults(loggers, standard_loggers)};
  std::erase_if(all, [](const Callback* callback) { return callback->order() != CallbackOrder::ordinary; });
  return {model, data_module, all, {}};
}

void TrainerState::conclude(Stage stage, const Participants& participants, Outcome& outcome) {
  auto& [result, signal, final_state] = outcome;
  latest_metrics = result.metrics;
  if (stage != Stage::fit) return;
  last_fit = result;
  const std::int64_t fingerprint = final_state.fingerprint(participants.model());
  finished_fit.emplace(FinishedFit{std::move(final_state), fingerprint, participants, {}});
  for (const Listener& listener : participants.listeners()) {
    finished_fit->lifetimes.push_back(Lifetime::of(*listener.hooks));
  }
  for (const Logger* logger : participants.loggers())
    finished_fit->lifetimes.push_back(Lifetime::of(*logger));
  advance_global_seed();
  // SLURM's warning has nothing left to stop in a fit that has ended anyway.
  const bool spent = signal != SIGINT && signal != SIGTERM && result.stop_reason != StopReason::interrupted;
  if (signal == 0 || spent) return;
  if (is_fatal(signal)) {
    flush_output();
    own_job ? own_job->group().leave() : leave_ddp_group();
  }
  std::raise(signal);
}

}  // namespace detail

Trainer::Trainer(Options options) : state_(std::make_unique<detail::TrainerState>(std::move(options))) {}
Trainer::Trainer(Trainer&& other) noexcept = default;
Trainer& Trainer::operator=(Trainer&& other) noexcept = default;
Trainer::~Trainer() = default;

void Trainer::adopt(std::shared_ptr<Callback> callback) {
  if (!callback) throw Error("Trainer::add was given a null callback");
  if (const std::string role = callback->sole_role();
      !role.empty() && std::ranges::count(state_->callbacks, role, &Callback::sole_role) > 0) {
    throw Error("Trainer::add: there is a callback that ", role, " already; keep one");
  }
  state_->callbacks.push_back(std::move(callback));
}

void Trainer::adopt(std::shared_ptr<Logger> logger) {
  if (!logger) throw Error("Trainer::add was given a null logger");
  state_->loggers.push_back(std::move(logger));
}

void Trainer::clear() {
  const detail::Busy busy(*state_);
  state_->callbacks.clear();
  state_->loggers.clear();
}

FitResult Trainer::run(Stage stage, ModelBase& model, const detail::DataPlan& data,
                       const RunOptions& options) {
  detail::TrainerState& trainer = *state_;
  const detail::Busy busy(trainer);
  const detail::Call call{stage, detail::options_for(stage, trainer.options),
                          trainer.participants(model, data.module), data, options};
  if (stage == Stage::fit) trainer.finished_fit.reset();
  detail::Outcome outcome;
  {
    detail::Group& group = trainer.group();
    const detail::SignalCatcher catcher(stage == Stage::fit ? detail::signals_to_catch(call.options)
                                                            : std::vector<int>());
    if (trainer.plan.start == detail::JobPlan::Start::fork) {
      const auto rank = [&](detail::Group& forked, const detail::Descriptor& file) {
        detail::Run run(call, trainer.plan, forked);
        // The caller has no generator on the device to pass on.
        run.placement.seed_device(detail::global_random_hash());
        hand_back(forked, run.participants, run.optimizers.all(), detail::run_call(run, trainer.last_fit),
                  file);
      };
      outcome = take_back(call.participants,
                          spawn_ranks(trainer.plan.place, detail::job_settings(call.options), rank));
    } else {
      detail::Run run(call, trainer.plan, group);
      outcome = detail::run_call(run, trainer.last_fit);
    }
    if (outcome.signal == 0) outcome.signal = detail::SignalCatcher::caught();
  }
  trainer.conclude(stage, call.participants, outcome);
  return std::move(outcome.result);
}

EvalResult Trainer::evaluate(Stage stage, ModelBase& model, const detail::DataPlan& data,
                             const RunOptions& options) {
  FitResult result = run(stage, model, data, options);
  return {.metrics = std::move(result.metrics), .outputs = std::move(result.outputs)};
}

std::filesystem::path Trainer::save_checkpoint(const std::filesystem::path& path,
                                               const SaveOptions& options) {
  detail::TrainerState& trainer = *state_;
  const detail::Busy busy(trainer);
  const auto& fit = trainer.finished_fit;
  if (!fit)
    throw Error("save_checkpoint: no fit of this Trainer has returned; fit first, or use save_weights");
  if (std::ranges::any_of(fit->lifetimes, &std::weak_ptr<const bool>::expired)) {
    throw Error(
        "save_checkpoint: the fit's model, data module, callback or logger is gone; save while all exist");
  }
  const bool forks = trainer.plan.start == detail::JobPlan::Start::fork;
  if (forks && trainer.plan.place.node_rank != 0) return detail::normal_path(path);
  TrainerOptions on_host = trainer.options;  // The caller of ddp_spawn must not start a device.
  on_host.accelerator = "cpu";
  on_host.devices = {};
  detail::Run run({Stage::fit, on_host, fit->participants, {}, {}}, trainer.plan, trainer.group());
  try {
    return run.save_final_state(fit->state, fit->fingerprint, trainer.last_fit, path, options);
  } catch (...) {
    run.tell_other_ranks(std::current_exception());
    throw;
  }
}

const Metrics& Trainer::callback_metrics() const {
  return state_->latest_metrics;
}

const Trainer::Options& Trainer::options() const {
  return state_->options;
}

const detail::Placement& Trainer::place() const {
  return state_->plan.start == detail::JobPlan::Start::fork ? state_->alone.place() : state_->plan.place;
}

detail::Group& Trainer::group_for(std::string_view name) {
  if (state_->busy && state_->plan.start == detail::JobPlan::Start::fork) {
    throw Error(name, " was called on the Trainer within a rank of ddp_spawn; call it on the Context");
  }
  return state_->group();
}

}  // namespace fulmen
