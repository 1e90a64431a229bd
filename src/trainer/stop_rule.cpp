#include "trainer/stop_rule.h"

#include <fulmen/core/messages.h>

#include "core/text.h"
#include "launch/signals.h"

namespace fulmen::detail {

bool minimum_met(const Run& run) {
  return run.progress.epoch >= run.options.min_epochs.value_or(0) &&
         run.progress.global_step >= run.options.min_steps.value_or(0);
}

std::optional<StopReason> reason_to_stop(Run& run) {
  const TrainerOptions& options = run.options;
  const Progress& at = run.progress;
  if (at.pending_batches > 0) return std::nullopt;  // Nothing falls within a group of batches.
  if (run.stop.signal != 0) return StopReason::interrupted;
  if (options.max_steps && at.global_step >= *options.max_steps) return StopReason::max_steps;
  if (const std::int64_t most = options.max_epochs.value_or(-1); most >= 0 && at.epoch >= most) {
    return StopReason::max_epochs;
  }
  if (options.max_time && at.elapsed >= options.max_time->count()) return StopReason::max_time;
  if (!run.stop.request) return std::nullopt;
  if (minimum_met(run)) return StopReason::should_stop;
  if (!std::exchange(run.stop.told_of_minimum, true)) {
    rank_zero_info(
        concat("training goes on until min_epochs and min_steps are met, although ", *run.stop.request));
  }
  return std::nullopt;
}

std::string stop_message(const Run& run, StopReason reason) {
  const TrainerOptions& options = run.options;
  switch (reason) {
    case StopReason::max_epochs:
      return concat("max_epochs = ", options.max_epochs.value_or(0), " is reached");
    case StopReason::max_steps: return concat("max_steps = ", options.max_steps.value_or(0), " is reached");
    case StopReason::max_time:
      return concat("max_time = ", seconds_text(options.max_time.value_or(std::chrono::seconds(0))),
                    " is reached");
    case StopReason::should_stop: return run.stop.request.value_or("the stepper has finished");
    case StopReason::no_batches: return "the training loader gave no batch";
    case StopReason::skipped: return "limit_train_batches is 0";
    case StopReason::interrupted: return concat("it got ", signal_name(run.stop.signal));
  }
  return {};
}

}  // namespace fulmen::detail
