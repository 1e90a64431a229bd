#include "train/step/accumulation.h"

#include <ranges>

#include <fulmen/core/messages.h>

namespace fulmen::detail {

void Accumulation::set_group_size(std::int64_t size, bool from_the_start) {
  if (pending() > 0) {
    throw Error(
        "set_accumulate_grad_batches was called within a group of batches; call it when accumulating() is "
        "false");
  }
  counts_ = {.accumulate = size, .accumulate_was_set = true};
  if (from_the_start) first_size_ = size;
}

void Accumulation::begin_epoch(std::int64_t epoch) {
  const auto later = plan_.upper_bound(epoch);
  if (later != plan_.begin()) set_group_size(std::prev(later)->second, /*from_the_start=*/false);
}

std::int64_t Accumulation::estimate_steps(std::optional<std::int64_t> length) {
  if (const std::int64_t epochs = options_.max_epochs.value_or(-1); length && epochs >= 0) {
    std::map<std::int64_t, std::int64_t> plan = plan_;
    plan.try_emplace(0, first_size_);
    std::int64_t steps = 0;
    for (std::int64_t end = epochs; const auto& [first, size] : plan | std::views::reverse) {
      steps += (*length + size - 1) / size * std::max<std::int64_t>(end - first, 0);
      end = std::min(end, first);
    }
    return estimate_.emplace(std::min<std::int64_t>(steps, options_.max_steps.value_or(steps)));
  }
  if (options_.max_steps) return estimate_.emplace(*options_.max_steps);
  throw Error(
      "estimated_stepping_batches needs max_steps, or max_epochs and a loader of known length, and is known "
      "from configure_optimizers on");
}

void Accumulation::check_estimate(std::int64_t steps) const {
  if (estimate_.value_or(steps) == steps) return;
  rank_zero_warn(concat("estimated_stepping_batches gave ", *estimate_, ", but the fit has taken ", steps,
                        " steps; a schedule that was built on it is off by that much"));
}

void Accumulation::restore(const LoadedCheckpoint& saved) {
  from_value(saved.resume.accumulation, counts_);
  if (counts_.accumulate < 1) throw Error("its progress makes no sense");
  if (!counts_.accumulate_was_set) counts_.accumulate = options_.accumulate_grad_batches;
}

}  // namespace fulmen::detail
