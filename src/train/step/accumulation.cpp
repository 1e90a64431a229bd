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

std::optional<std::int64_t> Accumulation::planned_size(std::int64_t epoch) const {
  const auto later = plan_.upper_bound(epoch);
  return later != plan_.begin() ? std::optional(std::prev(later)->second) : std::nullopt;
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

void Accumulation::save(Snapshot& state) const {
  Value& progress = state.resume["progress"];
  progress["accumulate"] = counts_.accumulate;
  progress["accumulate_was_set"] = counts_.accumulate_was_set;
  progress["pending_batches"] = counts_.pending_batches;
}

void Accumulation::restore(const LoadedCheckpoint& saved) {
  const Value& progress = saved.resume().at("progress");
  const bool was_set = progress.at("accumulate_was_set").as_bool();
  const std::int64_t size = progress.at("accumulate").as_int();
  if (size < 1) throw Error("its progress makes no sense");
  counts_ = {.accumulate = was_set ? size : static_cast<std::int64_t>(options_.accumulate_grad_batches),
             .accumulate_was_set = was_set,
             .pending_batches = progress.at("pending_batches").as_int()};
}

}  // namespace fulmen::detail
