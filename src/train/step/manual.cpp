#include <torch/csrc/autograd/variable.h>
#include <torch/utils.h>

#include "base/core/text.h"
#include "compute/kernels/write_watch.h"
#include "distributed/comm/sharded_tensor.h"
#include "distributed/comm/values.h"
#include "train/optim/optimizer_state.h"
#include "train/optim/real_views.h"
#include "train/optim/sharded_optimizer.h"
#include "train/step/gradients.h"
#include "train/step/learner.h"

namespace fulmen::detail {

void Learner::train_manually(const Forward& forward) {
  stepped_.clear();
  const WriteWatch writes(parameters_of(optimizers_));
  run_forward(forward);
  const auto is_written = [&](const at::Tensor& parameter) { return writes.has_changed(parameter); };
  for (const ScheduledOptimizer& entry : optimizers_) {
    const torch::optim::Optimizer& optimizer = *entry.optimizer;
    if (stepped_.contains(&optimizer)) continue;
    std::vector<at::Tensor> own = parameters_of(optimizer);
    for (const torch::optim::Optimizer* other : stepped_) own = distinct(own, parameters_of(*other));
    if (std::ranges::none_of(own, is_written)) continue;
    if (needs_real_views(optimizer)) {
      throw Error("training_step has changed complex weights without ctx.step, and LibTorch's ",
                  class_name(typeid(optimizer)), " steps those wrongly; call ctx.step(optimizer)");
    }
    if (phase_ != StepPhase::stepped && gradients_differ_between_ranks()) {
      throw Error(
          "training_step changed the weights without ctx.backward, so the ranks would drift apart; use "
          "ctx.backward and ctx.step");
    }
    phase_ = StepPhase::stepped;
  }
}

void Learner::manual_backward(const WeightedLoss& given, const BackwardOptions& options) {
  const auto& [loss, weight, is_given] = given;
  expect_loss(loss, "ctx.backward was given");
  // The ranks may differ in their passes without sync, so only the first pass of an accumulation asks.
  const bool asks = !weight_of_ranks_;
  if (asks) weight_of_ranks_ = sum_of_ranks(group_, "ctx.backward", weight);
  // Batch norm's collectives would leave gradients of zero, where one process has none.
  const bool all_are_left_out = asks && weight_of_ranks_ == 0;
  hooks_.before_backward();
  backward(all_are_left_out ? at::Tensor() : loss,
           weight > 0 ? weight * group_.size() / *weight_of_ranks_ : 0, options, weight);
  if (options.sync) weight_of_ranks_.reset();
  hooks_.after_backward();
}

void Learner::manual_step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure,
                          const std::function<double()>& weight) {
  expect_shardable(optimizer, options_.shard);
  stepped_.insert(&optimizer);
  at::Tensor loss = closure ? closure() : at::Tensor();
  if (gradients_differ_between_ranks()) {
    throw Error(
        "ctx.step would use gradients that differ between ranks; call ctx.backward before it, with sync left "
        "on; in Python, call manual_backward");
  }
  const auto loss_of_all_ranks = [&] {
    if (group_.size() == 1) return loss.defined() ? loss : torch::zeros({});
    return torch::scalar_tensor(mean_loss(group_, loss, weight()).value_or(0), torch::kDouble);
  };
  step(optimizer, closure ? std::function<void()>([&] { loss = closure(); }) : nullptr, loss_of_all_ranks);
}

void Learner::replace_parameter(const at::Tensor& parameter, const at::Tensor& contents,
                                const at::Tensor& source) {
  if (!parameter.defined() || !parameter.is_leaf() || !contents.defined()) {
    throw Error("replace_parameter needs a parameter and a defined tensor to put in it");
  }
  if (source.defined() && (source.dim() != 1 || source.scalar_type() != at::kLong || contents.dim() == 0 ||
                           parameter.dim() == 0 || source.size(0) != contents.size(0) ||
                           contents.sizes().slice(1) != parameter.sizes().slice(1) ||
                           source.lt(-1).logical_or(source.ge(parameter.size(0))).any().item<bool>())) {
    throw Error("replace_parameter: source is ", tensor_text(source), " for ", tensor_text(parameter),
                " becoming ", tensor_text(contents),
                "; it must hold one int64 for each new row, an old row's number or -1, and rows must keep "
                "their shape");
  }
  const torch::NoGradGuard no_grad;
  const at::Tensor data =
      contents.detach().to(parameter.options().requires_grad(false), false, /*copy=*/true);
  const auto carry_over = [&](const at::Tensor& old) {
    if (!source.defined()) return torch::zeros_like(data);
    const at::Tensor zero_row = torch::zeros_like(data.narrow(0, 0, std::min<std::int64_t>(data.size(0), 1)));
    return torch::cat({zero_row, unsharded(group_, old).to_dense()})
        .index_select(0, source.to(old.device()) + 1);
  };
  for (const ScheduledOptimizer& entry : optimizers_) reshape_state(*entry.optimizer, parameter, carry_over);
  const at::Tensor gradient = parameter.grad().defined() ? carry_over(parameter.grad()) : at::Tensor();
  parameter.set_data(data);
  for (const ScheduledOptimizer& entry : optimizers_) parallelism_.adopt(*entry.optimizer);
  parameter.mutable_grad() = gradient;
  // The old one remembers the old shape.
  if (auto* meta = torch::autograd::impl::get_autograd_meta(parameter)) meta->grad_accumulator_.reset();
}

}  // namespace fulmen::detail
