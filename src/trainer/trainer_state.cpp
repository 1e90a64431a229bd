#include "trainer/trainer_state.h"

#include <algorithm>
#include <csignal>
#include <iostream>
#include <set>

#include "comm/job.h"
#include "core/messages.h"
#include "core/random.h"
#include "core/text.h"
#include "launch/signals.h"
#include "trainer/checked_options.h"

namespace fulmen::detail {
namespace {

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

}  // namespace

TrainerState::TrainerState(TrainerOptions given)
    : options(resolve_options(std::move(given))),
      plan(plan_job(job_request(options))),
      standard_callbacks(default_callbacks(options)),
      standard_loggers(default_loggers(options)) {
  if (plan.start == JobPlan::Start::attach) set_process_rank(plan.place.rank);
  if (!plan.note.empty() && plan.place.rank == 0) rank_zero_info(plan.note);
  if (plan.start != JobPlan::Start::fork) options.accelerator.resolve();  // To fail early.
}

Group& TrainerState::group() {
  if (plan.start == JobPlan::Start::alone || plan.start == JobPlan::Start::fork) return alone;
  set_process_rank(plan.place.rank);
  return ddp_group(plan, job_settings(options));
}

Cast TrainerState::cast(ModelBase& model, const DataPlan& data) const {
  Cast cast{.model = model, .listeners = {}, .loggers = {}, .logger_keys = {}};
  std::multiset<std::string> keys;
  const auto unique = [&](const std::string& key) {
    const std::size_t count = keys.count(*keys.insert(key));
    return count == 1 ? key : concat(key, '#', count);
  };
  const auto enlist = [&](Hooks& hooks, const std::string& key, const std::string& name,
                          CallbackOrder order) {
    cast.listeners.push_back({.hooks = &hooks, .key = unique(key), .name = name, .order = order});
  };
  if (data.module != nullptr) {
    enlist(*data.module, data.module->state_key(), "the data module's hooks", CallbackOrder::ordinary);
  }

  std::vector<Callback*> ordered = with_defaults(callbacks, standard_callbacks);
  std::ranges::stable_sort(ordered, {}, &Callback::order);
  for (Callback* callback : ordered) {
    if (options.fast_dev_run > 0 && callback->order() != CallbackOrder::ordinary) continue;
    enlist(*callback, callback->state_key(), class_name(typeid(*callback)), callback->order());
  }
  enlist(model, "model", "the model's hooks", CallbackOrder::ordinary);
  if (options.fast_dev_run == 0) cast.loggers = with_defaults(loggers, standard_loggers);
  keys.clear();
  for (const Logger* logger : cast.loggers) cast.logger_keys.push_back(unique(logger->state_key()));
  return cast;
}

void TrainerState::conclude(Stage stage, const FitResult& result, int signal) {
  latest_metrics = result.metrics;
  if (stage == Stage::fit) {
    last_fit = result;
    advance_global_seed();
  }
  // SLURM's warning has nothing left to stop in a fit that has ended anyway.
  const bool spent = signal != SIGINT && signal != SIGTERM && result.stop_reason != StopReason::interrupted;
  if (signal == 0 || spent) return;
  if (is_fatal(signal)) {
    std::cout.flush();
    std::fflush(nullptr);
    leave_ddp_group();
  }
  std::raise(signal);
}

}  // namespace fulmen::detail
