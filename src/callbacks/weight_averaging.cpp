#include <cmath>
#include <numbers>

#include <torch/utils.h>

#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/trainer/model.h>

namespace fulmen {
namespace {

using Tensors = std::map<std::string, at::Tensor>;

constexpr const char* own_weights_key = "current_model_state";  // As in Lightning.

void copy_into(const torch::nn::Module& model, const Tensors& weights) {
  const torch::NoGradGuard no_grad;
  for (const auto& item : state_dict(model)) {
    if (const auto found = weights.find(item.key()); found != weights.end()) item->copy_(found->second);
  }
}

/// The average of a parameter that has been replaced starts again.
void forget_resized(const torch::nn::Module& model, Tensors& average) {
  const StateDict live = state_dict(model);
  std::erase_if(average, [&](const auto& entry) {
    return !live.contains(entry.first) || live[entry.first].sizes() != entry.second.sizes();
  });
}

}  // namespace

WeightAveraging::WeightAveraging(const Options& options) : options_(options) {
  const detail::OptionCheck check("WeightAveraging");
  if (options.decay) check.within_unit("decay", *options.decay);
  check.at_least(0, "update_every_n_steps", options.update_every_n_steps);
  check.at_least(0, "update_starting_at_epoch", options.update_starting_at_epoch);
  check.at_least(0, "update_starting_at_step", options.update_starting_at_step);
  register_state("average", average_);
  register_state("updates", updates_);
  register_state("seen_step", seen_step_);
}

void WeightAveraging::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  average_.clear();
  updates_ = seen_step_ = 0;
}

void WeightAveraging::update(const Context& ctx) {
  if (ctx.current_epoch() < options_.update_starting_at_epoch ||
      ctx.global_step() <= options_.update_starting_at_step) {
    return;
  }
  const torch::NoGradGuard no_grad;
  const double share = options_.decay ? 1 - *options_.decay : 1 / static_cast<double>(updates_ + 1);
  for (const auto& item : options_.use_buffers ? state_dict(ctx.model()) : ctx.model().named_parameters()) {
    if (!item->is_floating_point()) continue;
    // In float32 at least: in bfloat16, a small share would round to nothing.
    const at::Tensor latest = item->detach().to(at::promote_types(item->scalar_type(), at::kFloat));
    at::Tensor& mean = average_[item.key()];
    mean = mean.defined() && mean.sizes() == latest.sizes() ? mean.to(latest.device()).lerp_(latest, share)
                                                            : latest.clone();
  }
  ++updates_;
}

void WeightAveraging::on_train_batch_end(Context& ctx) {
  const bool stepped = std::exchange(seen_step_, ctx.global_step()) != ctx.global_step();
  if (stepped && options_.update_every_n_steps > 0 &&
      (ctx.global_step() - 1) % options_.update_every_n_steps == 0) {
    update(ctx);
  }
}

void WeightAveraging::on_train_epoch_end(Context& ctx) {
  WeightAveraging::on_train_batch_end(ctx);  // The end of a stream may have brought one more step.
  if (options_.update_every_n_steps == 0) update(ctx);
}

void WeightAveraging::use_average(const Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  forget_resized(ctx.model(), average_);
  for (const auto& item : state_dict(ctx.model())) {
    if (average_.contains(item.key())) own_[item.key()] = item->detach().clone();
  }
  copy_into(ctx.model(), average_);
}

void WeightAveraging::use_own(const Context& ctx) {
  copy_into(ctx.model(), std::exchange(own_, {}));
}

void WeightAveraging::on_validation_epoch_start(Context& ctx) {
  if (ctx.stage() == Stage::fit) WeightAveraging::on_train_batch_end(ctx);
  use_average(ctx);
}

void WeightAveraging::on_validation_end(Context& ctx) {
  use_own(ctx);
}

void WeightAveraging::on_exception(Context& ctx) {
  use_own(ctx);
}

void WeightAveraging::on_train_end(Context& ctx) {
  use_average(ctx);
}

void WeightAveraging::teardown(Context& /*ctx*/) {
  own_.clear();
}

void WeightAveraging::on_save_checkpoint(Context& ctx) {
  if (ctx.stage() != Stage::fit || average_.empty()) return;
  forget_resized(ctx.model(), average_);
  Value::Dict averaged = ctx.checkpoint().at("state_dict").as_dict();
  Value::Dict own = averaged;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::string& name = own[i].first.as_string();
    if (average_.contains(name)) {
      averaged[i].second = average_.at(name).to(own[i].second.as_tensor().scalar_type());
    }
    if (own_.contains(name)) own[i].second = own_.at(name);
  }
  ctx.checkpoint()["state_dict"] = averaged;
  ctx.checkpoint()[own_weights_key] = own;
}

void WeightAveraging::on_load_checkpoint(Context& ctx) {
  if (const Value* own = ctx.checkpoint().find(own_weights_key)) {
    copy_into(ctx.model(), from_value<Tensors>(*own));
  }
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
