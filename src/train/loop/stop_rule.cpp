#include "train/loop/stop_rule.h"

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "distributed/comm/values.h"
#include "distributed/launch/signals.h"

namespace fulmen::detail {

void StopRule::start_clock() {
  started_ = std::chrono::steady_clock::now() -
             std::chrono::duration_cast<std::chrono::nanoseconds>(std::chrono::duration<double>(elapsed()));
}

StopRule::Causes StopRule::own_causes() const {
  return {.request = requests_.empty() ? std::nullopt : std::optional(requests_.begin()->second),
          .signal = told_.signal == 0 && options_.handle_signals ? SignalCatcher::caught() : told_.signal};
}

double StopRule::own_elapsed() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - started_).count();
}

void StopRule::poll() {
  agreed_ = told_ = own_causes();
  elapsed_ = own_elapsed();
}

std::vector<double> StopRule::report(int rank) const {
  return {own_causes() == told_ ? 0. : 1., rank == 0 ? own_elapsed() : 0};
}

void StopRule::agree(Group& group, const std::vector<double>& sum_of_reports) {
  elapsed_ = sum_of_reports[1];
  if (sum_of_reports[0] == 0) return;
  told_ = own_causes();
  agreed_.request.reset();
  for (const Value& causes : gather_from_ranks(group, "the exchange of reasons to stop", to_value(told_))) {
    const auto theirs = from_value<Causes>(causes);
    if (!agreed_.request) agreed_.request = theirs.request;
    if (agreed_.signal == 0) agreed_.signal = theirs.signal;
  }
}

bool StopRule::minimum_met() const {
  return progress_.epoch >= options_.min_epochs.value_or(0) &&
         progress_.global_step >= options_.min_steps.value_or(0);
}

std::optional<StopReason> StopRule::reason() {
  if (accumulation_.pending() > 0) return std::nullopt;  // Nothing falls within a group of batches.
  if (signal() != 0) return StopReason::interrupted;
  if (options_.max_steps && progress_.global_step >= *options_.max_steps) return StopReason::max_steps;
  if (const std::int64_t most = options_.max_epochs.value_or(-1); most >= 0 && progress_.epoch >= most) {
    return StopReason::max_epochs;
  }
  if (options_.max_time && elapsed() >= options_.max_time->count()) return StopReason::max_time;
  if (!is_requested()) return std::nullopt;
  if (minimum_met()) return StopReason::should_stop;
  if (!std::exchange(told_of_minimum_, true)) {
    rank_zero_info("training goes on until min_epochs and min_steps are met, although " + *agreed_.request);
  }
  return std::nullopt;
}

std::string StopRule::message() const {
  switch (outcome_.value_or(StopReason::skipped)) {
    case StopReason::max_epochs:
      return concat("max_epochs = ", options_.max_epochs.value_or(0), " is reached");
    case StopReason::max_steps: return concat("max_steps = ", options_.max_steps.value_or(0), " is reached");
    case StopReason::max_time:
      return concat("max_time = ", seconds_text(options_.max_time.value_or(std::chrono::seconds(0))),
                    " is reached");
    case StopReason::should_stop: return agreed_.request.value_or("the stepper has finished");
    case StopReason::no_batches: return "the training loader gave no batch";
    case StopReason::skipped: return "limit_train_batches is 0";
    case StopReason::interrupted: return concat("it got ", signal_name(signal()));
  }
  return {};
}

void StopRule::save(Checkpoint& state) const {
  // The others stop a resumed run only if this one is cut off before they have had their effect.
  const bool held_back = !minimum_met() || accumulation_.pending() > 0 || signal() != 0;
  state.resume.elapsed = elapsed();
  if (held_back) state.own_rank().stop_requests = requests_;
  state.own_rank().all_stop_requests = requests_;
}

void StopRule::restore(const LoadedCheckpoint& saved) {
  elapsed_ = saved.resume.elapsed;
  for (RankCheckpoint& rank : saved.inherited_ranks()) {
    requests_.merge(saved.stop_is_pending ? rank.all_stop_requests : rank.stop_requests);
  }
}

}  // namespace fulmen::detail
