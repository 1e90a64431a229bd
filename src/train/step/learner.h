#pragma once

#include <functional>
#include <set>

#include <fulmen/trainer/model.h>

#include "base/core/profiler.h"
#include "compute/devices/numerics.h"
#include "compute/kernels/backward_plan.h"
#include "distributed/parallel/gradient_sync.h"
#include "train/activity.h"
#include "train/metrics/latest_metrics.h"
#include "train/optim/sharded_optimizer.h"
#include "train/step/accumulation.h"
#include "train/step/untrained_check.h"

namespace fulmen::detail {

/// How far a batch has come, for a checkpoint after an exception.
enum class StepPhase : std::uint8_t { none, forward, backward, stepped };

/// The hooks that lie within a step.
struct StepHooks {
  std::function<void()> before_zero_grad, before_backward, after_backward, before_step, after_step;
};

/// Turns losses into optimizer steps. It owns the optimizers, their schedulers, the scaler and the open group
/// of batches.
class Learner {
 public:
  struct WeightedLoss {
    at::Tensor loss;
    double weight = 0;
  };
  /// Runs the model's step on the current batch.
  using Forward = std::function<WeightedLoss()>;

  Learner(const ModelBase& model, const TrainerOptions& options, Group& group, at::DeviceType device,
          const Progress& progress, Profiler& profiler, Activity& activity, StepHooks hooks)
      : model_(model),
        options_(options),
        group_(group),
        device_(device),
        progress_(progress),
        profiler_(profiler),
        activity_(activity),
        hooks_(std::move(hooks)) {}
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;
  /// Drops sharded gradients, which are of no use outside the run.
  ~Learner();

  const Optimizers& optimizers() const { return optimizers_; }
  Accumulation& accumulation() { return accumulation_; }
  bool has_stepped() const { return phase_ == StepPhase::stepped; }
  /// What the model's step last returned, detached.
  const at::Tensor& loss() const { return loss_; }
  /// Whether the optimizer is running the batch again.
  bool recomputing() const { return recomputing_; }

  // learner.cpp: a step.

  /// `batch` must live until `end_batch`.
  void begin_batch(const RankBatch& batch);
  /// Runs forward and, under automatic optimization, backward, and steps if the batch completes its group.
  void train(const Forward& forward);
  /// Steps for a group that the end of a stream has left unfinished.
  void flush();
  void end_batch();
  /// Replaces `end_batch` after an exception, and tells how far the batch had come.
  StepPhase abandon_batch() { return std::exchange(phase_, StepPhase::none); }
  /// Notes a collective call in the model's step, which its backward pass may answer.
  void note_collective() { communicated_ = true; }
  void clip(const torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm);

  // manual.cpp: the calls of `Context` for a step that optimizes, or changes its parameters, by itself.

  void manual_backward(const WeightedLoss& given, const BackwardOptions& options);
  void manual_step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure,
                   const std::function<double()>& weight);
  /// Whether a pass without sync has used the batch's weight.
  bool weight_is_in_use() const { return weight_of_ranks_.has_value(); }
  void replace_parameter(const at::Tensor& parameter, const at::Tensor& contents, const at::Tensor& source);
  /// `Context::unsharded`.
  at::Tensor unsharded(const at::Tensor& tensor);

  // schedules.cpp: what is set up, and what changes from step to step.

  /// Takes what `configure_optimizers` gave, and checks it against the options. Collective.
  void configure(Optimizers optimizers);
  void set_group_size(std::int64_t size);
  void begin_epoch();
  /// Updates the scaler and the schedulers, once `global_step` has counted a step.
  void count_step();
  void end_training() const { untrained_.end_training(); }
  void count_epoch() { step_schedulers(Interval::epoch); }
  /// Steps the schedulers that follow a metric, unless it is missing and `awaited`.
  void step_monitoring_schedulers(Interval interval, const LatestMetrics& metrics,
                                  const std::function<bool(std::string_view)>& awaited);

  // learner_state.cpp: checkpoints.

  /// Collective, unless a rank has died.
  void save(Snapshot& state) const;
  void save_optimizers(Snapshot& state) const;
  /// For a `ResumePoint`, which has no room for the optimizers: their options, and the schedulers.
  void save_rates(Snapshot& state) const;
  // These two are collective under sharding.
  void restore_optimizers(const LoadedCheckpoint& saved);
  void restore_gradients(const LoadedCheckpoint& saved);

 private:
  /// Of the batches in the open group.
  struct GroupTotals {
    /// What each loss was divided by: a guess at the weight of all batches and ranks, which all ranks share.
    double unit = 0;
    /// This rank's weights so far, and its losses times those if the optimizer wants the loss.
    double weight = 0;
    double loss = 0;
    FULMEN_FIELDS(unit, weight, loss)
  };

  WeightedLoss run_forward(const Forward& forward);
  /// A `training_step` that has changed trained weights counts as a step, even if `ctx.step` has not.
  void train_manually(const Forward& forward);
  void forward_and_backward(const Forward& forward, bool completes_group);
  GradientSync::Outcome backward(const at::Tensor& loss, double factor, const BackwardOptions& options,
                                 double weight);
  void complete_gradients(const GradientSync::Outcome& outcome);
  void step_group(const Forward& forward);
  void step(torch::optim::Optimizer& optimizer, const std::function<void()>& recompute,
            const std::function<at::Tensor()>& loss);
  void prepare_step(torch::optim::Optimizer& optimizer);
  void recompute_gradients(torch::optim::Optimizer& optimizer, const std::function<void()>& recompute);

  bool has_overflowed(const torch::optim::Optimizer& optimizer) const;
  bool gradients_differ_between_ranks() const { return group_.size() > 1 && (!synced_ || sync_.outdated()); }
  std::vector<at::Tensor> with_model_parameters() const;
  /// A number that changes whenever a trained tensor does.
  std::int64_t weights_version() const;

  /// Makes `state` fit the optimizer at `index`. Returns whether its scheduler's state does too.
  bool match_by_name(std::size_t index, Value& state, const LoadedCheckpoint& saved);

  bool is_due(const ScheduledOptimizer& entry, Interval interval) const;
  void step_schedulers(Interval interval);

  const ModelBase& model_;
  const TrainerOptions& options_;
  Group& group_;
  at::DeviceType device_;
  const Progress& progress_;
  Profiler& profiler_;
  Activity& activity_;
  StepHooks hooks_;

  Optimizers optimizers_;
  /// Their groups as they were given, with repeats.
  std::vector<std::vector<std::vector<at::Tensor>>> given_groups_;
  /// The size of all groups when they were last rid of repeats.
  std::size_t checked_size_ = 0;
  /// For each scheduler that follows a metric, when the value that it last got was measured.
  std::map<std::size_t, std::int64_t> observed_;
  std::optional<GradScaler> scaler_;
  Accumulation accumulation_{options_};
  GroupTotals totals_;
  std::unique_ptr<Parallelism> parallelism_ = options_.shard == Shard::optimizer && group_.size() > 1
                                                  ? make_sharded_optimizer(group_)
                                                  : make_replicated(group_);
  GradientSync sync_{group_, *parallelism_};
  BackwardPlan plan_;
  UntrainedCheck untrained_;
  /// Whether the checkpoint of a resume had other parameters, without `strict_loading`.
  bool parameters_changed_ = false;

  // Of the current batch.
  const RankBatch* batch_ = nullptr;
  StepPhase phase_ = StepPhase::none;
  at::Tensor loss_;
  bool left_out_ = false;
  bool recomputing_ = false;
  bool communicated_ = false;
  bool synced_ = false;
  /// The optimizers that `ctx.step` has stepped.
  std::set<const torch::optim::Optimizer*> stepped_;
  std::optional<double> weight_of_ranks_;
};

}  // namespace fulmen::detail
