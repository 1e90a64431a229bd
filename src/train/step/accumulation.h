#pragma once

#include <map>

#include <fulmen/trainer/options.h>

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// How many batches make a group, whose gradients add up to one optimizer step, and how full the open group
/// is.
class Accumulation {
 public:
  struct Counts {
    std::int64_t accumulate = 1;
    /// Whether a hook has put that in place of the option.
    bool accumulate_was_set = false;
    std::int64_t pending_batches = 0;
    FULMEN_FIELDS(accumulate, accumulate_was_set, pending_batches)
  };

  explicit Accumulation(const TrainerOptions& options)
      : options_(options), first_size_(options.accumulate_grad_batches), counts_{.accumulate = first_size_} {}

  std::int64_t group_size() const { return counts_.accumulate; }
  /// The batches whose gradients wait for a step.
  std::int64_t pending() const { return counts_.pending_batches; }
  void add_batch() { ++counts_.pending_batches; }
  void close_group() { counts_.pending_batches = 0; }

  /// From the next group on. `from_the_start` says that no epoch will have had another size.
  void set_group_size(std::int64_t size, bool from_the_start);
  void plan_group_size(std::int64_t size, std::int64_t epoch) { plan_[epoch] = size; }
  bool has_plan() const { return !plan_.empty(); }
  void begin_epoch(std::int64_t epoch);

  /// `Context::estimated_stepping_batches`, for epochs of `length` batches.
  std::int64_t estimate_steps(std::optional<std::int64_t> length);
  /// Warns if that was asked, and the fit has taken another number of `steps`.
  void check_estimate(std::int64_t steps) const;

  const Counts& mark() const { return counts_; }
  void rewind(const Counts& mark) { counts_ = mark; }

  void save(Checkpoint& state) const { state.resume.accumulation = to_value(counts_); }
  void restore(const LoadedCheckpoint& saved);

 private:
  const TrainerOptions& options_;
  /// The size from each epoch on, and before the first of those.
  std::map<std::int64_t, std::int64_t> plan_;
  std::int64_t first_size_;
  Counts counts_;
  std::optional<std::int64_t> estimate_;
};

}  // namespace fulmen::detail
