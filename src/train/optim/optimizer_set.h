#pragma once

#include <fulmen/trainer/model.h>

#include "base/core/checkpoint.h"
#include "distributed/parallel/parallelism.h"
#include "train/progress.h"

namespace fulmen::detail {

/// Owns a fit's optimizers and their schedulers.
class OptimizerSet {
 public:
  OptimizerSet(const ModelBase& model, const TrainerOptions& options, Parallelism& parallelism,
               const Progress& progress)
      : model_(model), options_(options), parallelism_(parallelism), progress_(progress) {}

  /// Takes what `configure_optimizers` gave, and checks it against the options. Collective.
  void configure(Optimizers optimizers, Group& group, bool plans_accumulation);
  const Optimizers& all() const { return all_; }
  /// Their classes and options, as the program gave them.
  Value identity() const;
  /// Rids the groups of repeats again, if a hook has added parameters.
  void drop_new_repeats();

  /// Tells the schedulers that a step or an epoch has ended, and steps those that are due and follow no
  /// metric.
  void count(Interval ended);
  /// After how many batches a metric was measured, if it has been.
  using MeasuredAt = std::function<std::optional<std::int64_t>(const std::string&)>;
  /// Steps the others. Each value counts once.
  void follow_metrics(Interval ended, const MeasuredAt& measured_at, const Context& ctx);

  // optimizer_set_state.cpp

  /// All but the optimizers' tensors, for which a `ResumePoint` has no room.
  void save_rates(Checkpoint& state) const;
  void save(Checkpoint& state) const;
  /// Collective under sharding.
  void restore(const LoadedCheckpoint& saved);
  /// The parameters to which the `count` gradients of that checkpoint belong, unless they have changed.
  std::optional<std::vector<at::Tensor>> owners_of_gradients(std::size_t count) const;

 private:
  bool is_due(const Schedule& schedule, Interval ended) const;
  void save_shared(Checkpoint& state) const;
  /// The options with which the optimizer at `index` began, as far as the checkpoint shows.
  Value::List configured_then(std::size_t index, const Value& state, const LoadedCheckpoint& saved) const;
  /// Makes `state` fit the optimizer at `index`. Returns whether its schedulers' state does too.
  bool match_by_name(std::size_t index, Value& state, const LoadedCheckpoint& saved);

  const ModelBase& model_;
  const TrainerOptions& options_;
  Parallelism& parallelism_;
  const Progress& progress_;
  Optimizers all_;
  /// Their groups as they were given, with repeats.
  std::vector<std::vector<std::vector<at::Tensor>>> given_groups_;
  /// The options of those groups.
  Value::List configured_;
  /// The size of all groups when they were last rid of repeats.
  std::size_t checked_size_ = 0;
  /// For each scheduler that follows a metric, when the value that it last got was measured.
  std::map<std::size_t, std::int64_t> observed_;
  /// Whether the checkpoint of a resume had other parameters, without `strict_loading`.
  bool parameters_changed_ = false;
};

}  // namespace fulmen::detail
