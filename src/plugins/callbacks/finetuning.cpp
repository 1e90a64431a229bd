#include <algorithm>
#include <cmath>
#include <iomanip>

#include <torch/optim/lbfgs.h>

#include <fulmen/callbacks/finetuning.h>
#include <fulmen/trainer/model.h>

namespace fulmen {

BackboneFinetuning::BackboneFinetuning(Options options) : options_(std::move(options)) {
  const detail::OptionCheck check("BackboneFinetuning");
  check.that(!options_.backbone.empty(), "backbone", "\"\"", "the name of a submodule");
  check.above_zero("backbone_initial_ratio_lr", options_.backbone_initial_ratio_lr);
  check.above_zero("growth", options_.growth);
  check.at_least(0, "unfreeze_backbone_at_epoch", options_.unfreeze_backbone_at_epoch);
  register_state("unfrozen", unfrozen_);
}

std::vector<at::Tensor> BackboneFinetuning::set_trainable(const Context& ctx, bool trainable) const {
  const auto modules = ctx.model().named_modules();
  if (!modules.contains(options_.backbone)) {
    throw Error("BackboneFinetuning: the model has no submodule ", std::quoted(options_.backbone),
                "; it has ", to_value(ctx.model().named_children().keys()));
  }
  std::vector<at::Tensor> changed;
  for (const auto& module : modules[options_.backbone]->modules()) {
    const bool batch_norm = module->named_buffers(false).contains("running_mean");
    if (batch_norm && options_.train_bn) continue;
    if (batch_norm) module->train(trainable);
    for (const at::Tensor& parameter : module->parameters(false)) {
      if (parameter.requires_grad() != trainable) changed.push_back(parameter.set_requires_grad(trainable));
    }
  }
  return changed;
}

void BackboneFinetuning::unfreeze(const Context& ctx) {
  const std::vector<at::Tensor> thawed = set_trainable(ctx, true);
  torch::optim::Optimizer& optimizer = ctx.optimizers()[0];
  for (auto& group : optimizer.param_groups()) {
    std::erase_if(group.params(), [&](const at::Tensor& held) {
      return std::ranges::any_of(thawed,
                                 [&](const at::Tensor& parameter) { return parameter.is_same(held); });
    });
  }
  group_ = optimizer.param_groups().size();
  // Not `add_param_group`, which refuses a parameter that has state, as Adagrad's have from the start.
  optimizer.param_groups().emplace_back(thawed, optimizer.defaults().clone());
  unfrozen_ = true;
}

// They train from the start, also if `configure_optimizers` has left the backbone out.
void BackboneFinetuning::adopt_batch_norms(const Context& ctx) {
  const auto is_held = [&](const at::Tensor& parameter) {
    return std::ranges::any_of(ctx.optimizers(), [&](const ScheduledOptimizer& entry) {
      return std::ranges::any_of(entry.optimizer->param_groups(), [&](const auto& group) {
        return std::ranges::any_of(group.params(),
                                   [&](const at::Tensor& held) { return held.is_same(parameter); });
      });
    });
  };
  for (const at::Tensor& parameter : ctx.model().named_modules()[options_.backbone]->parameters()) {
    if (parameter.requires_grad() && !is_held(parameter)) {
      ctx.optimizers()[0].param_groups().front().params().push_back(parameter);
    }
  }
  adopted_ = true;
}

Value BackboneFinetuning::save_state() const {
  Value state = Callback::save_state();
  state["adopted"] = adopted_;
  return state;
}

void BackboneFinetuning::load_state(const Value& state) {
  Callback::load_state(state);
  adopted_ = state.find("adopted") != nullptr && state.at("adopted").as_bool();
}

void BackboneFinetuning::setup(Context& ctx) {
  if (ctx.stage() != Stage::fit) return;
  unfrozen_ = adopted_ = false;
  set_trainable(ctx, false);
}

void BackboneFinetuning::on_fit_start(Context& ctx) {
  if (dynamic_cast<torch::optim::LBFGS*>(&ctx.optimizers()[0]) != nullptr) {
    throw Error(
        "BackboneFinetuning needs a second parameter group, which LBFGS cannot have; use another optimizer");
  }
  // A resume: the optimizer must have its parameters before its state is restored.
  if (adopted_) adopt_batch_norms(ctx);
  if (unfrozen_) unfreeze(ctx);
}

void BackboneFinetuning::on_train_start(Context& ctx) {
  adopt_batch_norms(ctx);
}

void BackboneFinetuning::on_train_epoch_start(Context& ctx) {
  if (!unfrozen_ && ctx.current_epoch() >= options_.unfreeze_backbone_at_epoch) unfreeze(ctx);
}

// At every batch, so that the backbone follows the first group's scheduler.
void BackboneFinetuning::on_train_batch_start(Context& ctx) {
  if (!unfrozen_) return;
  const double ratio = options_.backbone_initial_ratio_lr *
                       std::pow(options_.growth, ctx.current_epoch() - options_.unfreeze_backbone_at_epoch);
  auto& groups = ctx.optimizers()[0].param_groups();
  groups[group_].options().set_lr(groups.front().options().get_lr() *
                                  (options_.should_align ? std::min(ratio, 1.0) : ratio));
}

}  // namespace fulmen
