#include <torch/optim/lbfgs.h>

#include "base/core/conversion.h"
#include "distributed/comm/values.h"
#include "train/optim/parameters.h"
#include "train/step/learner.h"

namespace fulmen::detail {

void Learner::configure(Optimizers optimizers) {
  optimizers_ = std::move(optimizers);
  for (const ScheduledOptimizer& entry : optimizers_) {
    if (!entry.optimizer) throw Error("configure_optimizers gave a null optimizer");
    OptionCheck("configure_optimizers").at_least(1, "frequency", entry.timing.frequency);
    auto& given = given_groups_.emplace_back();
    for (const auto& group : entry.optimizer->param_groups()) given.push_back(group.params());
    drop_repeats(*entry.optimizer);
    expect_shardable(*entry.optimizer, options_.shard);
    parallelism_->adopt(*entry.optimizer);
    if (entry.scheduler) entry.scheduler->attach(*entry.optimizer);
    if (dynamic_cast<torch::optim::LBFGS*>(entry.optimizer.get()) != nullptr &&
        (options_.accumulate_grad_batches > 1 || options_.precision == Precision::fp16_mixed)) {
      throw Error(
          "LBFGS runs each batch several times, so it works with neither accumulate_grad_batches nor "
          "fp16_mixed");
    }
  }
  if (!model_.automatic_optimization) {
    if (options_.accumulate_grad_batches > 1 || options_.gradient_clip_val || accumulation_.has_plan()) {
      throw Error(
          "Trainer: accumulate_grad_batches and gradient_clip_val are for automatic optimization; "
          "in training_step, call ctx.step less often, or ctx.clip_gradients");
    }
  } else if (optimizers_.size() != 1) {
    throw Error("configure_optimizers gave ", optimizers_.size(),
                " optimizers; give one, or set automatic_optimization to false");
  }
  for (const std::vector<at::Tensor>& set : overlapping_sets(parameters_of(optimizers_))) {
    if (set.size() == 1 || parallelism_->keeps_whole_gradients()) continue;
    throw Error(
        "Shard::optimizer cannot shard ", name_in(model_, set[0]).value_or("a tensor"), " and ",
        name_in(model_, set[1]).value_or("another"),
        ", which share their memory; register one tensor and transpose it in forward, or use Shard::none");
  }
  if (options_.precision == Precision::fp16_mixed) scaler_.emplace();
  broadcast_tensors(group_, "the broadcast of the optimizers' own tensors",
                    unowned_parameters(optimizers_, model_));
}

void Learner::set_group_size(std::int64_t size) {
  if (!model_.automatic_optimization)
    throw Error("set_accumulate_grad_batches is for automatic optimization");
  accumulation_.set_group_size(size, /*from_the_start=*/optimizers_.size() == 0);
}

void Learner::begin_epoch() {
  if (const auto size = accumulation_.planned_size(progress_.epoch)) set_group_size(*size);
}

void Learner::count_step() {
  if (scaler_) scaler_->update();
  step_schedulers(Interval::step);
}

bool Learner::is_due(const ScheduledOptimizer& entry, Interval interval) const {
  const std::int64_t count = interval == Interval::step ? progress_.global_step : progress_.epoch + 1;
  return model_.automatic_optimization && entry.scheduler && count % entry.timing.frequency == 0 &&
         entry.timing.interval.value_or(entry.scheduler->default_interval()) == interval;
}

void Learner::step_schedulers(Interval interval) {
  for (const ScheduledOptimizer& entry : optimizers_) {
    if (model_.automatic_optimization && entry.scheduler) entry.scheduler->count(interval);
    if (is_due(entry, interval) && entry.scheduler->monitor() == nullptr) entry.scheduler->step();
  }
}

void Learner::step_monitoring_schedulers(Interval interval, const LatestMetrics& metrics,
                                         const std::function<bool(std::string_view)>& awaited) {
  for (std::size_t next = 0; const ScheduledOptimizer& entry : optimizers_) {
    const std::size_t index = next++;
    if (!is_due(entry, interval) || entry.scheduler->monitor() == nullptr) continue;
    if (!entry.scheduler->needs_score()) {
      entry.scheduler->step();
      continue;
    }
    // Each value counts once.
    const std::string& name = entry.scheduler->monitor()->name();
    const std::optional<Measurement> score = metrics.measurement(name, progress_.total_batches);
    std::int64_t& observed = observed_.try_emplace(index, -1).first->second;
    if (score ? std::exchange(observed, score->batches) != score->batches : !awaited(name)) {
      entry.scheduler->step(metrics.callback_metrics());
    }
  }
}

}  // namespace fulmen::detail
