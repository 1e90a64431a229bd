#pragma once

#include <functional>
#include <set>

#include <fulmen/trainer/model.h>

#include "base/core/profiler.h"
#include "compute/devices/numerics.h"
#include "compute/kernels/backward_plan.h"
#include "distributed/parallel/gradient_sync.h"
#include "train/activity.h"
#include "train/optim/optimizer_set.h"
#include "train/step/accumulation.h"
#include "train/step/untrained_check.h"

namespace fulmen::detail {

/// How far a batch has come, for a checkpoint after an exception.
enum class StepPhase : std::uint8_t { none, forward, backward, stepped };

/// The hooks that lie within a step.
struct StepHooks {
  std::function<void()> before_zero_grad, before_backward, after_backward, before_step, after_step;
  std::function<void(torch::optim::Optimizer&)> clip;
  /// Runs a backward pass that may run a part of the step again, with its collectives.
  std::function<void(const std::function<void()>&)> as_part_of_step;
};

/// Turns losses into optimizer steps. It owns the gradients of the open group of batches, and the scaler.
class Learner {
 public:
  struct WeightedLoss {
    at::Tensor loss;
    double weight = 0;
    /// Whether the step has set that weight itself.
    bool is_given = false;
  };
  /// Runs the model's step on the current batch.
  using Forward = std::function<WeightedLoss()>;

  Learner(const ModelBase& model, const TrainerOptions& options, Group& group, at::DeviceType device,
          const Progress& progress, OptimizerSet& optimizers, Parallelism& parallelism,
          Accumulation& accumulation, Profiler& profiler, Activity& activity, StepHooks hooks)
      : model_(model),
        options_(options),
        group_(group),
        device_(device),
        progress_(progress),
        set_(optimizers),
        parallelism_(parallelism),
        accumulation_(accumulation),
        profiler_(profiler),
        activity_(activity),
        hooks_(std::move(hooks)) {
    if (options.precision == Precision::fp16_mixed) scaler_.emplace();
  }
  Learner(const Learner&) = delete;
  Learner& operator=(const Learner&) = delete;
  /// Drops sharded gradients, which are of no use outside the run.
  ~Learner();

  bool has_stepped() const { return phase_ == StepPhase::stepped; }
  bool has_run_backward() const { return phase_ >= StepPhase::backward; }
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
  /// Updates the scaler and the schedulers, once `global_step` has counted a step.
  void count_step();
  void end_batch();
  void end_training() const { untrained_.end_training(); }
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

  // learner_state.cpp: checkpoints.

  /// Collective, unless a rank has died.
  void save(Checkpoint& state) const;
  /// Collective under sharding.
  void restore(const LoadedCheckpoint& saved);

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

  const ModelBase& model_;
  const TrainerOptions& options_;
  Group& group_;
  at::DeviceType device_;
  const Progress& progress_;
  OptimizerSet& set_;
  const Optimizers& optimizers_ = set_.all();
  Parallelism& parallelism_;
  Accumulation& accumulation_;
  Profiler& profiler_;
  Activity& activity_;
  StepHooks hooks_;

  std::optional<GradScaler> scaler_;
  GroupTotals totals_;
  GradientSync sync_{group_, parallelism_};
  BackwardPlan plan_;
  UntrainedCheck untrained_;

  // Of the current batch.
  const RankBatch* batch_ = nullptr;
  StepPhase phase_ = StepPhase::none;
  at::Tensor loss_;
  bool has_varying_weights_ = false;
  bool left_out_ = false;
  bool recomputing_ = false;
  bool communicated_ = false;
  bool synced_ = false;
  /// The optimizers that `ctx.step` has stepped.
  std::set<const torch::optim::Optimizer*> stepped_;
  std::optional<double> weight_of_ranks_;
};

}  // namespace fulmen::detail
