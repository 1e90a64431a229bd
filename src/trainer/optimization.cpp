#include "trainer/optimization.h"

#include <iomanip>

#include <torch/csrc/autograd/variable.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include "core/text.h"
#include "optim/fused_step.h"
#include "optim/optimizer_state.h"
#include "trainer/exchange.h"

namespace fulmen {
namespace detail {
namespace {

std::string name_of(const Run& run, const at::Tensor& parameter) {
  for (const auto& named : run.cast.model.named_parameters()) {
    if (named.value().is_same(parameter)) return concat("the parameter ", std::quoted(named.key()));
  }
  return concat("a parameter of the optimizer (", tensor_text(parameter), ")");
}

bool ignores_closure(const torch::optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return type == typeid(torch::optim::SGD) || type == typeid(torch::optim::Adam) ||
         type == typeid(torch::optim::AdamW) || type == typeid(torch::optim::RMSprop) ||
         type == typeid(torch::optim::Adagrad);
}

at::Tensor loss_of_all_ranks(Run& run, const at::Tensor& own) {
  if (run.group.size() == 1) return own.defined() ? own : torch::zeros({});
  const bool counts = own.defined() && run.training.weight > 0;
  return torch::scalar_tensor(
      run.context.all_reduce(counts ? own.item<double>() * run.training.weight : 0, Reduce::mean),
      torch::kDouble);
}

void expect_manual(const Run& run, const char* call) {
  if (run.cast.model.automatic_optimization) {
    throw Error(
        call, " is for manual optimization; set automatic_optimization to false in the model's constructor");
  }
  if (run.now.scope != Scope::train_batch) {
    throw Error(call, " cannot be called from ", run.where, "; call it in training_step");
  }
}

}  // namespace

void expect_loss(const at::Tensor& loss, const char* origin) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error(origin, ' ', tensor_text(loss), "; the loss must be a scalar, such as its mean()");
  }
  if (!loss.requires_grad()) {
    throw Error(origin,
                " a loss that has no gradient; compute it from the parameters, without detach() or item()");
  }
}

void average_gradients(Run& run, const std::function<void()>& compute) {
  if (run.group.size() == 1) {
    compute();
    return;
  }
  std::vector<at::Tensor> parameters;
  for (const ScheduledOptimizer& entry : run.training.optimizers) {
    std::ranges::copy(parameters_of(*entry.optimizer), std::back_inserter(parameters));
  }
  // Under manual optimization, the optimizers may be the model's own business.
  run.gradients.prepare(parameters.empty() ? run.cast.model.parameters() : parameters);
  compute();
  const Profiler::Part part(run.profiler, "communication");
  const std::optional<GradientSync::Unused> unused = run.gradients.finish();
  if (unused && run.cast.model.automatic_optimization && !run.options.find_unused_parameters) {
    throw Error(name_of(run, unused->parameter), " got no gradient on rank ", unused->rank,
                "; use it in the loss, freeze it, or set find_unused_parameters");
  }
}

void backward(Run& run, const at::Tensor& loss, double factor, const BackwardOptions& options) {
  call(run, FULMEN_HOOK(on_before_backward));
  const auto compute = [&] {
    if (!loss.defined()) return;
    const Profiler::Part part(run.profiler, "backward");
    const Autocast plain(run.options.precision, run.residence.device().type(), false);
    const char* outer = std::exchange(run.where, "backward");
    const double scale =
        factor * run.training.weight * (run.training.scaler ? run.training.scaler->scale : 1);
    // In float32 at least, which holds the scaler's factor.
    (scale == 1 ? loss : loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * scale)
        .backward({}, options.retain_graph);
    run.where = outer;
  };
  options.sync ? average_gradients(run, compute) : compute();
  run.training.synced = options.sync;
  call(run, FULMEN_HOOK(on_after_backward));
}

bool unscale_gradients(Run& run, torch::optim::Optimizer& optimizer) {
  return !run.training.scaler || run.training.scaler->unscale(&optimizer, parameters_of(optimizer));
}

void clip_gradients(Run& run, torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  const Profiler::Part part(run.profiler, "optimizer");
  const torch::NoGradGuard no_grad;
  unscale_gradients(run, optimizer);
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
  }
  if (gradients.empty()) return;
  if (algorithm == ClipAlgorithm::value) {
    for (const at::Tensor& gradient : gradients) gradient.clamp_(-limit, limit);
    return;
  }
  const at::Tensor norm = torch::stack(at::_foreach_norm(gradients)).norm();
  const at::Tensor factor = (limit / (norm + 1e-6)).clamp_max(1);
  if (factor.is_cpu() && factor.item<double>() == 1) {
    return;  // On a device, looking would cost more than multiplying.
  }
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
}

void step_optimizer(Run& run, torch::optim::Optimizer& optimizer,
                    const std::function<at::Tensor()>& closure) {
  const Profiler::Part part(run.profiler, "optimizer");
  const Autocast plain(run.options.precision, run.residence.device().type(), false);
  const bool usable = unscale_gradients(run, optimizer);
  if (run.training.scaler) run.training.scaler->stepped(&optimizer);
  if (!usable) return;
  if (closure && !ignores_closure(optimizer)) {
    optimizer.step([&] { return loss_of_all_ranks(run, closure()); });
  } else if (!run.options.fused_optimizers || !try_fused_step(optimizer)) {
    optimizer.step(nullptr);
  }
  call(run, FULMEN_HOOK(on_after_optimizer_step));
}

}  // namespace detail

void Context::backward(const at::Tensor& loss, const BackwardOptions& options) {
  detail::expect_manual(run_, "ctx.backward");
  detail::expect_loss(loss, "ctx.backward was given");
  detail::user_collective(run_, "ctx.backward");
  detail::backward(run_, loss, 1, options);
}

void Context::clip_gradients(torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  detail::OptionCheck("clip_gradients").above_zero("the limit", limit);
  detail::clip_gradients(run_, optimizer, limit, algorithm);
}

void Context::step(torch::optim::Optimizer& optimizer, const std::function<at::Tensor()>& closure) {
  detail::expect_manual(run_, "ctx.step");
  detail::user_collective(run_, "ctx.step");
  at::Tensor loss = closure ? closure() : at::Tensor();
  if (world_size() > 1 && (!run_.training.synced || run_.gradients.outdated())) {
    throw Error(
        "ctx.step would use gradients that differ between ranks; call ctx.backward before it, with sync left "
        "on");
  }
  detail::unscale_gradients(run_, optimizer);
  detail::call(run_, FULMEN_HOOK(on_before_optimizer_step));
  const auto evaluate = [&] {
    if (loss.defined()) return std::exchange(loss, {});
    const detail::Moment again(run_, detail::Scope::train_batch);
    again->muted = true;
    return closure();
  };
  detail::step_optimizer(run_, optimizer, closure ? std::function<at::Tensor()>(evaluate) : nullptr);
  run_.training.stepped = true;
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
