#include <algorithm>

#include <fulmen/core/messages.h>
#include <fulmen/trainer/trainer.h>

#include "comm/job.h"
#include "core/random.h"
#include "launch/signals.h"
#include "trainer/checked_options.h"
#include "trainer/eval_loop.h"
#include "trainer/feeds.h"
#include "trainer/fit_loop.h"
#include "trainer/hand_back.h"
#include "trainer/session.h"
#include "trainer/trainer_state.h"

namespace fulmen {
namespace {

using detail::Run;

/// One rank's part in a call.
FitResult run_call(Run& run, const FitResult& last_fit) {
  try {
    detail::Start start = open_session(run, last_fit);
    if (run.stage == Stage::fit) {
      fit(run, std::move(start));
    } else {
      start.checkpoint = {};
      open_feeds(run);
      open_records(run, start);
      if (!run.eval_feeds.empty()) detail::evaluate(run);
    }
    return close_session(run);
  } catch (...) {
    fail_session(run, std::current_exception());
    throw;
  }
}

TrainerOptions options_for(Stage stage, TrainerOptions options) {
  if (stage == Stage::fit && !options.max_epochs && !options.max_steps && !options.max_time) {
    rank_zero_warn("max_epochs is not set, so it is 1000; set it to -1 to train without a limit");
    options.max_epochs = 1000;
  }
  return options;
}

}  // namespace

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

FitResult Trainer::run(Stage stage, ModelBase& model, const detail::DataPlan& data,
                       const RunOptions& options) {
  detail::TrainerState& trainer = *state_;
  const detail::Busy busy(trainer);
  const detail::Cast cast = trainer.cast(model, data);
  const TrainerOptions limits = options_for(stage, trainer.options);
  FitResult result;
  int signal = 0;
  {
    detail::Group& group = trainer.group();
    const detail::SignalCatcher catcher(stage == Stage::fit ? detail::signals_to_catch(limits)
                                                            : std::vector<int>());
    if (trainer.plan.start == detail::JobPlan::Start::fork) {
      const auto rank = [&](detail::Group& forked, const detail::Descriptor& file) {
        Run run(limits, trainer.plan, forked, stage, cast, data, options);
        // The caller has no generator on the device to pass on.
        run.residence.seed_device(detail::global_random_hash());
        hand_back(run, run_call(run, trainer.last_fit), file);
      };
      std::tie(result, signal) =
          take_back(cast, spawn_ranks(trainer.plan.place, detail::job_settings(limits), rank));
    } else {
      Run run(limits, trainer.plan, group, stage, cast, data, options);
      result = run_call(run, trainer.last_fit);
      signal = run.stop.signal;
    }
    if (signal == 0) signal = detail::SignalCatcher::caught();
  }
  trainer.conclude(stage, result, stage == Stage::fit ? signal : 0);
  return result;
}

EvalResult Trainer::evaluate(Stage stage, ModelBase& model, const detail::DataPlan& data,
                             const RunOptions& options) {
  FitResult result = run(stage, model, data, options);
  return {.metrics = std::move(result.metrics), .outputs = std::move(result.outputs)};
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
