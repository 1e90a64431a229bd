#include "train/step/learner.h"

#include <iomanip>

#include <torch/optim.h>
#include <torch/utils.h>

#include "base/core/scope.h"
#include "base/core/text.h"
#include "distributed/comm/sharded_tensor.h"
#include "distributed/comm/values.h"
#include "train/optim/optimizer.h"
#include "train/optim/parameters.h"
#include "train/step/gradients.h"

namespace fulmen::detail {
namespace {

std::string describe_parameter(const torch::nn::Module& model, const at::Tensor& parameter) {
  const std::optional<std::string> name = name_in(model, parameter);
  return name ? concat("the parameter ", std::quoted(*name))
              : concat("a parameter of the optimizer (", tensor_text(parameter), ")");
}

}  // namespace

Learner::~Learner() {
  if (parallelism_.keeps_whole_gradients()) return;
  for (const at::Tensor& parameter : with_model_parameters()) {
    if (is_sharded(parameter.grad())) parameter.mutable_grad().reset();
  }
}

void Learner::begin_batch(const RankBatch& batch) {
  batch_ = &batch;
  phase_ = StepPhase::forward;
  loss_.reset();
  weight_of_ranks_.reset();
}

void Learner::train(const Forward& forward) {
  if (model_.automatic_optimization) {
    const bool completes_group =
        accumulation_.pending() + 1 >= accumulation_.group_size() || progress_.exhausted;
    forward_and_backward(forward, completes_group);
    completes_group ? step_group(accumulation_.pending() == 0 ? forward : nullptr)
                    : accumulation_.add_batch();
    return;
  }
  train_manually(forward);
}

void Learner::flush() {
  if (left_out_) loss_.reset();
  complete_gradients(backward({}, 0, {}, totals_.weight));
  step_group(nullptr);
}

void Learner::count_step() {
  if (scaler_) scaler_->update();
  set_.count(Interval::step);
}

void Learner::end_batch() {
  phase_ = StepPhase::none;
  untrained_.report(model_, [this] { return parameters_of(optimizers_); });
}

Learner::WeightedLoss Learner::run_forward(const Forward& forward) {
  communicated_ = false;
  WeightedLoss result = forward();
  if (!result.loss.defined()) result.weight = 0;
  if (batch_->samples > 0 && result.loss.defined()) loss_ = result.loss.detach();
  left_out_ = result.weight == 0;
  return result;
}

/// Leaves the batch's gradients added to those of its group, and averaged if the group is complete.
void Learner::forward_and_backward(const Forward& forward, bool completes_group) {
  const auto [loss, weight, is_given] = run_forward(forward);
  has_varying_weights_ = is_given && (group_.size() > 1 || accumulation_.group_size() > 1);
  const bool has_graph = loss.defined() && loss.requires_grad();
  if (weight > 0 || has_graph) expect_loss(loss, "training_step returned");
  const bool communicated = communicated_;  // What the hooks do has no backward pass.
  if (accumulation_.pending() == 0) {
    hooks_.before_zero_grad();
    Optimizer::of(optimizers_[0])->zero_grad();
    totals_ = {};
  }
  if (totals_.unit == 0) {
    // Any unit gives the same result, so ranks do not wait to hear the true one unless float16 needs it.
    const bool exact = group_.size() == 1 || scaler_;
    totals_.unit = static_cast<double>(accumulation_.group_size()) *
                   (exact ? sum_of_ranks(group_, "the sum of the weights", weight)
                          : static_cast<double>(batch_->total_samples.value_or(0)));
  }
  totals_.weight += weight;
  if (weight > 0 && uses_closure(optimizers_[0])) totals_.loss += weight * loss.item<double>();

  // A rank without samples runs the hooks too, as they may hold collectives.
  const bool with_hooks = weight > 0 || group_.size() > 1;
  if (with_hooks) hooks_.before_backward();
  communicated_ = communicated;
  const double factor = weight > 0 ? weight * group_.size() / totals_.unit : 0;
  const bool sync = completes_group || !parallelism_.keeps_whole_gradients();
  const auto outcome = backward(has_graph ? loss : at::Tensor(), factor, {.sync = sync}, totals_.weight);
  if (completes_group) complete_gradients(outcome);
  if (with_hooks) hooks_.after_backward();
}

/// Adds the gradients of `loss` times `factor`, and averages them across ranks if `options` say so. The
/// outcome has `weight`, added up over the ranks if they met.
GradientSync::Outcome Learner::backward(const at::Tensor& loss, double factor, const BackwardOptions& options,
                                        double weight) {
  phase_ = std::max(phase_, StepPhase::backward);
  if (loss.defined() && UntrainedCheck::is_due(progress_)) {
    std::vector<at::Tensor> known =
        model_.automatic_optimization ? parameters_of(optimizers_) : with_model_parameters();
    batch_->batch.for_each_tensor([&](const at::Tensor& input) { known.push_back(input); });
    untrained_.look(loss, known);
  }
  const bool syncs = options.sync && group_.size() > 1;
  GradientSync::Outcome outcome{.unused = std::nullopt, .weight = weight};
  const auto compute = [&](double scale) {
    if (syncs || !parallelism_.keeps_whole_gradients()) {
      std::vector<at::Tensor> trained = parameters_of(optimizers_);
      if (trained.empty()) trained = with_model_parameters();
      syncs ? sync_.prepare(trained, loss, /*has_collectives=*/communicated_)
            : keep_own_gradients(trained, group_);
    }
    // A batch that is left out still takes part in the collectives of its backward pass.
    if (loss.defined() && (factor > 0 || (communicated_ && group_.size() > 1))) {
      const Profiler::Part part(profiler_, "backward");
      const Autocast plain(options_.precision, device_, false);
      const auto pass = [&] {
        untrained_.in_backward([&] {
          add_gradients(loss, factor * scale, options.retain_graph, options_.compile ? &plan_ : nullptr);
        });
      };
      activity_.during("backward",
                       [&] { communicated_&& group_.size() > 1 ? hooks_.as_part_of_step(pass) : pass(); });
    }
    if (!syncs) return;
    const Profiler::Part part(profiler_, "communication");
    outcome = sync_.finish(weight);
    if (model_.automatic_optimization && accumulation_.pending() > 0 &&
        parallelism_.keeps_whole_gradients()) {
      average_frozen_gradients(group_, parameters_of(optimizers_));
    }
  };
  scaler_ ? scaler_->scaled(with_model_parameters(), compute) : compute(1);
  synced_ = options.sync;
  return outcome;
}

/// Turns the group's gradients into those of its mean loss, now that its whole weight is known.
void Learner::complete_gradients(const GradientSync::Outcome& outcome) {
  const auto& [unused, weight] = outcome;
  if (unused && !options_.find_unused_parameters) {
    throw Error(describe_parameter(model_, unused->parameter), " got no gradient on rank ", unused->rank,
                "; use it in the loss, freeze it, or set find_unused_parameters");
  }
  if (weight == 0) {
    optimizers_[0].zero_grad();
  } else if (weight != totals_.unit || (has_varying_weights_ && device_ != at::kCPU)) {
    // Where the two are equal by chance, leaving this out would be another program for a lazy device.
    scale_gradients(parameters_of(optimizers_), totals_.unit / weight);
  }
}

/// `forward` is null if the group has several batches, which cannot be run again.
void Learner::step_group(const Forward& forward) {
  torch::optim::Optimizer& optimizer = optimizers_[0];
  const auto recompute = [&] {
    if (!forward) {
      throw Error(
          optimizer_name(optimizer),
          " runs the batch again, but this step has several batches; do not accumulate gradients with it");
    }
    forward_and_backward(forward, true);
  };
  const auto loss = [&] {
    if (group_.size() == 1 && forward && totals_.weight > 0) return loss_;
    return torch::scalar_tensor(mean_of_ranks(group_, totals_.loss, totals_.weight).value_or(0),
                                torch::kDouble);
  };
  const at::Tensor first_loss = loss_;
  accumulation_.close_group();
  step(optimizer, recompute, loss);
  loss_ = first_loss;
}

/// Calls the two optimizer hooks, and steps between them unless the gradients have overflowed. `recompute`
/// gives the gradients anew, and `loss` the loss of all ranks that goes with the present ones.
void Learner::step(torch::optim::Optimizer& optimizer, const std::function<void()>& recompute,
                   const std::function<at::Tensor()>& loss) {
  const bool usable = !has_overflowed(optimizer);
  prepare_step(optimizer);
  if (scaler_) scaler_->stepped(usable);
  if (usable) {
    const Profiler::Part part(profiler_, "optimizer");
    const Autocast plain(options_.precision, device_, false);
    if (recompute && uses_closure(optimizer)) {
      Optimizer::of(optimizer)->step_with_closure([&] { recompute_gradients(optimizer, recompute); }, loss);
    } else {
      parallelism_.step(optimizer, [&] { Optimizer::of(optimizer)->step(options_.fused_optimizers); });
    }
  }
  phase_ = StepPhase::stepped;
  if (usable) hooks_.after_step();
}

void Learner::prepare_step(torch::optim::Optimizer& optimizer) {
  hooks_.before_step();
  set_.drop_new_repeats();
  complete_state(optimizer);
  if (model_.automatic_optimization) hooks_.clip(optimizer);
}

void Learner::recompute_gradients(torch::optim::Optimizer& optimizer,
                                  const std::function<void()>& recompute) {
  const auto leave = set_for_scope(recomputing_, true);
  const torch::AutoGradMode with_gradients(true);
  const Autocast autocast(options_.precision, device_, true);
  // In mid-step, it is too late to skip the step.
  for (recompute(); has_overflowed(optimizer); recompute()) {
    if (scaler_->back_off()) continue;
    throw Error("the gradients are not finite when ", optimizer_name(optimizer),
                " runs the batch again; lower the learning rate, or use bf16_mixed");
  }
  if (model_.automatic_optimization) prepare_step(optimizer);
}

void Learner::clip(const torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  const Profiler::Part part(profiler_, "optimizer");
  if (algorithm == ClipAlgorithm::value && has_overflowed(optimizer)) return;  // Clamping would hide that.
  clip_gradients(group_, distinct(parameters_of(optimizer)), limit, algorithm);
}

bool Learner::has_overflowed(const torch::optim::Optimizer& optimizer) const {
  return scaler_ && !gradients_are_finite(group_, parameters_of(optimizer));
}

/// Under manual optimization, the optimizers may be the model's own business.
std::vector<at::Tensor> Learner::with_model_parameters() const {
  std::vector<at::Tensor> all = parameters_of(optimizers_);
  std::ranges::copy(model_.parameters(), std::back_inserter(all));
  return distinct(all);
}

}  // namespace fulmen::detail
