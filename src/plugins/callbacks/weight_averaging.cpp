#include <cmath>
#include <numbers>

#include <torch/utils.h>

#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/trainer/model.h>

#include "base/core/binary.h"

namespace fulmen {

WeightAveraging::WeightAveraging(const Options& options) : options_(options) {
  const detail::OptionCheck check("WeightAveraging");
  if (options.decay) check.within_unit("decay", *options.decay);
  check.at_least(0, "update_every_n_steps", options.update_every_n_steps);
  check.at_least(0, "update_starting_at_epoch", options.update_starting_at_epoch);
  check.at_least(0, "update_starting_at_step", options.update_starting_at_step);
  register_state("average", average_);
  register_state("updates", updates_);
}

Value WeightAveraging::save_state() const {
  Value state = Callback::save_state();
  state["updated_epoch"] = updated_epoch_;
  return state;
}

void WeightAveraging::load_state(const Value& state) {
  Callback::load_state(state);
  if (const Value* epoch = state.find("updated_epoch")) updated_epoch_ = epoch->as_int();
}

void WeightAveraging::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  average_.clear();
  updates_ = 0;
  updated_epoch_ = -1;
  ctx.evaluate_with(average_);
}

void WeightAveraging::update(const Context& ctx) {
  if (ctx.current_epoch() < options_.update_starting_at_epoch ||
      ctx.global_step() <= options_.update_starting_at_step) {
    return;
  }
  const torch::NoGradGuard no_grad;
  const double share = options_.decay ? 1 - *options_.decay : 1 / static_cast<double>(updates_ + 1);
  std::map<const void*, at::Tensor> updated;  // A tied parameter has several names, and one average.
  for (const auto& item : options_.use_buffers ? state_dict(ctx.model()) : ctx.model().named_parameters()) {
    if (!detail::is_fractional(*item)) continue;
    at::Tensor& mean = average_[item.key()];
    at::Tensor& result = updated[item->unsafeGetTensorImpl()];
    if (!result.defined()) {
      // In float32 at least: in bfloat16, a small share would round to nothing.
      const at::Tensor latest = item->detach().to(at::promote_types(item->scalar_type(), at::kFloat));
      result = mean.defined() && mean.sizes() == latest.sizes()
                   ? mean.to(latest.device()).lerp_(latest, share)
                   : latest.clone();
    }
    mean = result;
  }
  ++updates_;
}

void WeightAveraging::on_step_end(Context& ctx) {
  const std::int64_t every = options_.update_every_n_steps;
  if (every > 0 && (ctx.global_step() - 1) % every == 0) update(ctx);
}

void WeightAveraging::update_for_epoch(const Context& ctx) {
  if (options_.update_every_n_steps > 0) return;
  if (std::exchange(updated_epoch_, ctx.current_epoch()) != ctx.current_epoch()) update(ctx);
}

// Before the epoch's one validation, so that its score is that of the average in the epoch's checkpoint.
void WeightAveraging::on_validation_start(Context& ctx) {
  if (ctx.stage() == Stage::fit && !ctx.sanity_checking() && !ctx.stop_reason() &&
      ctx.validates_once_per_epoch()) {
    update_for_epoch(ctx);
  }
}

void WeightAveraging::on_train_epoch_end(Context& ctx) {
  update_for_epoch(ctx);
}

EMAWeightAveraging::EMAWeightAveraging(const Options& options)
    : WeightAveraging({.decay = options.decay,
                       .update_every_n_steps = options.update_every_n_steps,
                       .update_starting_at_epoch = options.update_starting_at_epoch,
                       .update_starting_at_step = options.update_starting_at_step,
                       .use_buffers = options.use_buffers}) {}

StochasticWeightAveraging::StochasticWeightAveraging(const Options& options)
    : WeightAveraging({.update_every_n_steps = 0,
                       .update_starting_at_epoch = std::max<std::int64_t>(options.swa_epoch_start, 0)}),
      schedule_(options) {
  const detail::OptionCheck check("StochasticWeightAveraging");
  check.at_least(0, "annealing_epochs", options.annealing_epochs);
  check.at_least(0, "swa_epoch_start", options.swa_epoch_start);
  check.above_zero("swa_lr", options.swa_lr);
  register_state("rates_before", rates_before_);
}

void StochasticWeightAveraging::setup(Context& ctx) {
  WeightAveraging::setup(ctx);
  if (ctx.stage() == Stage::fit) rates_before_.clear();
}

// At every batch, as a scheduler may have set the rate since the last.
void StochasticWeightAveraging::on_train_batch_start(Context& ctx) {
  const std::int64_t epochs = ctx.current_epoch() - schedule_.swa_epoch_start;
  if (epochs < 0) return;
  const double done = epochs >= schedule_.annealing_epochs
                          ? 1
                          : static_cast<double>(epochs) / static_cast<double>(schedule_.annealing_epochs);
  std::size_t index = 0;
  for (const ScheduledOptimizer& entry : ctx.optimizers()) {
    for (auto& group : entry.optimizer->param_groups()) {
      if (index == rates_before_.size()) rates_before_.push_back(group.options().get_lr());
      group.options().set_lr(
          std::lerp(rates_before_[index++], schedule_.swa_lr, (1 - std::cos(std::numbers::pi * done)) / 2));
    }
  }
}

}  // namespace fulmen
