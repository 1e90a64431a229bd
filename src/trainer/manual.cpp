// Context's calls for a step that optimizes, or changes its parameters, by itself.
#include <torch/csrc/autograd/variable.h>
#include <torch/utils.h>

#include "core/text.h"
#include "optim/optimizer_state.h"
#include "trainer/exchange.h"
#include "trainer/optimization.h"

namespace fulmen {
namespace {

void expect_manual(const detail::Run& run, const char* call) {
  if (run.cast.model.automatic_optimization) {
    throw Error(
        call, " is for manual optimization; set automatic_optimization to false in the model's constructor");
  }
  if (run.now.scope != detail::Scope::train_batch) {
    throw Error(call, " cannot be called from ", run.where, "; call it in training_step");
  }
}

}  // namespace

void Context::backward(const at::Tensor& loss, const BackwardOptions& options) {
  expect_manual(run_, "ctx.backward");
  detail::expect_loss(loss, "ctx.backward was given");
  detail::user_collective(run_, "ctx.backward");
  // The ranks may differ in their passes without sync, so only the first pass of an accumulation asks.
  std::optional<double>& total = run_.training.total_weight;
  const double weight = loss_weight();
  if (!total) total = detail::sum_of_ranks(run_.group, "ctx.backward", weight);
  detail::call(run_, FULMEN_HOOK(on_before_backward));
  detail::backward(run_, loss, weight > 0 ? weight * world_size() / *total : 0, options, weight);
  if (options.sync) total.reset();
  detail::call(run_, FULMEN_HOOK(on_after_backward));
}

void Context::clip_gradients(torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  detail::OptionCheck("clip_gradients").above_zero("the limit", limit);
  detail::clip_gradients(run_, optimizer, limit, algorithm);
}

void Context::step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure) {
  expect_manual(run_, "ctx.step");
  detail::user_collective(run_, "ctx.step");
  at::Tensor loss = closure ? closure() : at::Tensor();
  if (world_size() > 1 && (!run_.training.synced || run_.gradients.outdated())) {
    throw Error(
        "ctx.step would use gradients that differ between ranks; call ctx.backward before it, with sync left "
        "on");
  }
  const auto loss_of_all_ranks = [&] {
    if (world_size() == 1) return loss.defined() ? loss : torch::zeros({});
    const double weight = loss.defined() ? loss_weight() : 0;
    return torch::scalar_tensor(
        detail::mean_of_ranks(run_.group, weight > 0 ? loss.item<double>() * weight : 0, weight).value_or(0),
        torch::kDouble);
  };
  detail::step_optimizer(run_, optimizer,
                         closure ? std::function<void()>([&] { loss = closure(); }) : nullptr,
                         loss_of_all_ranks);
}

void Context::replace_parameter(const at::Tensor& parameter, const at::Tensor& contents,
                                const at::Tensor& source) {
  if (!parameter.defined() || !parameter.is_leaf() || !contents.defined()) {
    throw Error("replace_parameter needs a parameter and a defined tensor to put in it");
  }
  if (source.defined() && (source.dim() != 1 || source.scalar_type() != at::kLong || contents.dim() == 0 ||
                           parameter.dim() == 0 || source.size(0) != contents.size(0) ||
                           contents.sizes().slice(1) != parameter.sizes().slice(1) ||
                           source.lt(-1).logical_or(source.ge(parameter.size(0))).any().item<bool>())) {
    throw Error("replace_parameter: source is ", detail::tensor_text(source), " for ",
                detail::tensor_text(parameter), " becoming ", detail::tensor_text(contents),
                "; it must hold one int64 for each new row, an old row's number or -1, and rows must keep "
                "their shape");
  }
  const torch::NoGradGuard no_grad;
  const at::Tensor data =
      contents.detach().to(parameter.options().requires_grad(false), false, /*copy=*/true);
  const auto carry_over = [&](const at::Tensor& old) {
    if (!source.defined()) return torch::zeros_like(data);
    const at::Tensor zero_row = torch::zeros_like(data.narrow(0, 0, std::min<std::int64_t>(data.size(0), 1)));
    return torch::cat({zero_row, old}).index_select(0, source.to(old.device()) + 1);
  };
  for (const ScheduledOptimizer& entry : run_.training.optimizers) {
    detail::reshape_state(*entry.optimizer, parameter, carry_over);
  }
  const at::Tensor gradient =
      parameter.grad().defined() ? carry_over(parameter.grad().to_dense()) : at::Tensor();
  parameter.set_data(data);
  parameter.mutable_grad() = gradient;
  // The old one remembers the old shape.
  if (auto* meta = torch::autograd::impl::get_autograd_meta(parameter)) meta->grad_accumulator_.reset();
  run_.progress.resized = true;
}

}  // namespace fulmen
