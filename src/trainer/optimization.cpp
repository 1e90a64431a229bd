#include "trainer/optimization.h"

#include <iomanip>

#include <torch/optim.h>
#include <torch/utils.h>

#include "core/text.h"
#include "optim/fused_step.h"
#include "optim/optimizer_state.h"

namespace fulmen::detail {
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

}  // namespace fulmen::detail
