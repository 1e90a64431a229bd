#include "trainer/optimization.h"

#include <bit>
#include <iomanip>

#include <c10/util/ScopeExit.h>
#include <torch/optim.h>
#include <torch/utils.h>

#include <fulmen/core/messages.h>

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

/// Under manual optimization, the optimizers may be the model's own business.
std::vector<at::Tensor> with_model_parameters(const Run& run) {
  std::vector<at::Tensor> all = parameters_of(run.training.optimizers);
  std::ranges::copy(run.cast.model.parameters(), std::back_inserter(all));
  return distinct(all);
}

// Walking the graph costs time, so it is done in ever fewer batches.
void look_for_strays(Run& run, const at::Tensor& loss) {
  const auto count = static_cast<std::uint64_t>(run.progress.position.batches + 1);
  const bool due =
      std::has_single_bit(count) && std::has_single_bit(static_cast<std::uint64_t>(run.progress.epoch + 1));
  if (run.training.told_of_strays || !due) return;
  std::vector<at::Tensor> known = run.cast.model.automatic_optimization
                                      ? parameters_of(run.training.optimizers)
                                      : with_model_parameters(run);
  run.now.share->batch.for_each_tensor([&](const at::Tensor& input) { known.push_back(input); });
  std::ranges::copy(leaves_of(loss), std::back_inserter(run.training.strays));
  run.training.strays = distinct(run.training.strays, known);
}

void run_backward(Run& run, const at::Tensor& loss, double factor, bool retain_graph) {
  const Profiler::Part part(run.profiler, "backward");
  const Autocast plain(run.options.precision, run.residence.device().type(), false);
  // A batch that is left out gets here only for the collectives in its backward pass. Its NaN must go
  // nowhere.
  std::vector<std::pair<at::Tensor, unsigned>> filters;
  for (const at::Tensor& leaf : factor == 0 ? leaves_of(loss) : std::vector<at::Tensor>()) {
    filters.emplace_back(leaf, leaf.register_hook([](const at::Tensor& gradient) {
      return gradient.defined() ? gradient.nan_to_num(0, 0, 0) : gradient;
    }));
  }
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& [leaf, filter] : filters) leaf.remove_hook(filter);
  });
  const char* outer = std::exchange(run.where, "backward");
  // In float32 at least, which holds the scaler's factor.
  (factor == 1 ? loss : loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * factor)
      .backward({}, retain_graph);
  run.where = outer;
}

void prepare_step(Run& run, torch::optim::Optimizer& optimizer) {
  call(run, FULMEN_HOOK(on_before_optimizer_step));
  std::size_t size = 0;
  for (const ScheduledOptimizer& entry : run.training.optimizers) {
    for (const auto& group : entry.optimizer->param_groups()) size += group.params().size();
  }
  if (std::exchange(run.training.checked_size, size) != size) {  // A hook has added parameters.
    for (const ScheduledOptimizer& entry : run.training.optimizers) drop_repeats(*entry.optimizer);
  }
  complete_state(optimizer);
  if (const auto limit = run.options.gradient_clip_val) {
    clip_gradients(run, optimizer, *limit, run.options.gradient_clip_algorithm);
  }
}

bool has_overflowed(const Run& run, const torch::optim::Optimizer& optimizer) {
  return run.training.scaler && !GradScaler::usable(parameters_of(optimizer));
}

void run_again(Run& run, torch::optim::Optimizer& optimizer, const std::function<void()>& recompute) {
  const Moment again(run, Scope::train_batch);
  again->muted = true;
  const torch::AutoGradMode with_gradients(true);
  const Autocast autocast(run.options.precision, run.residence.device().type(), true);
  // In mid-step, it is too late to skip the step.
  for (recompute(); has_overflowed(run, optimizer); recompute()) {
    if (run.training.scaler->back_off()) continue;
    throw Error("the gradients are not finite when ", class_name(typeid(optimizer)),
                " runs the batch again; lower the learning rate, or use bf16_mixed");
  }
  if (run.cast.model.automatic_optimization) prepare_step(run, optimizer);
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

double backward(Run& run, const at::Tensor& loss, double factor, const BackwardOptions& options,
                double weight) {
  run.training.phase = std::max(run.training.phase, StepPhase::backward);
  if (loss.defined()) look_for_strays(run, loss);
  const bool meets = options.sync && run.group.size() > 1;
  const auto compute = [&](double scale) {
    if (meets) {
      const std::vector<at::Tensor> trained = parameters_of(run.training.optimizers);
      run.gradients.prepare(trained.empty() ? with_model_parameters(run) : trained);
    }
    if (loss.defined() && (factor > 0 || (run.training.communicated && run.group.size() > 1))) {
      run_backward(run, loss, factor * scale, options.retain_graph);
    }
    if (!meets) return;
    const Profiler::Part part(run.profiler, "communication");
    const auto [unused, total] = run.gradients.finish(weight);
    weight = total;
    if (unused && run.cast.model.automatic_optimization && !run.options.find_unused_parameters) {
      throw Error(name_of(run, unused->parameter), " got no gradient on rank ", unused->rank,
                  "; use it in the loss, freeze it, or set find_unused_parameters");
    }
  };
  run.training.scaler ? run.training.scaler->scaled(with_model_parameters(run), compute) : compute(1);
  run.training.synced = options.sync;
  return weight;
}

void report_strays(Run& run) {
  std::vector<std::string> names;
  for (const at::Tensor& stray : run.training.strays) {
    if (stray.use_count() == 1 || !stray.grad().defined()) continue;
    const auto registered = run.cast.model.named_parameters();
    const auto found =
        std::ranges::find_if(registered, [&](const auto& named) { return named->is_same(stray); });
    names.push_back(found != registered.end() ? found->key()
                                              : concat("an unregistered ", tensor_text(stray)));
  }
  run.training.strays.clear();
  if (names.empty()) return;
  run.training.told_of_strays = true;
  rank_zero_warn(
      concat("these get gradients, but no optimizer holds them, so they are never trained: ", join(names),
             "; register each layer with register_module, give it to the optimizer, or freeze it"));
}

void clip_gradients(Run& run, torch::optim::Optimizer& optimizer, double limit, ClipAlgorithm algorithm) {
  const Profiler::Part part(run.profiler, "optimizer");
  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : distinct(parameters_of(optimizer))) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
  }
  if (gradients.empty()) return;
  if (algorithm == ClipAlgorithm::value) {
    if (has_overflowed(run, optimizer)) return;  // Clamping would hide that from the step.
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

bool uses_closure(const torch::optim::Optimizer& optimizer) {
  const std::type_info& type = typeid(optimizer);
  return type != typeid(torch::optim::SGD) && type != typeid(torch::optim::Adam) &&
         type != typeid(torch::optim::AdamW) && type != typeid(torch::optim::RMSprop) &&
         type != typeid(torch::optim::Adagrad);
}

std::int64_t weights_version(const Run& run) {
  std::int64_t version = 0;
  for (const ScheduledOptimizer& entry : run.training.optimizers) {
    for (const at::Tensor& parameter : parameters_of(*entry.optimizer)) version += parameter._version();
  }
  return version;
}

void step_optimizer(Run& run, torch::optim::Optimizer& optimizer, const std::function<void()>& recompute,
                    const std::function<at::Tensor()>& loss) {
  const bool usable = !has_overflowed(run, optimizer);
  prepare_step(run, optimizer);
  if (run.training.scaler) run.training.scaler->stepped(usable);
  if (usable) {
    const Profiler::Part part(run.profiler, "optimizer");
    const Autocast plain(run.options.precision, run.residence.device().type(), false);
    if (recompute && uses_closure(optimizer)) {
      // The first call gets what was just computed, unless the optimizer has moved the weights before it.
      std::int64_t computed_for = weights_version(run);
      optimizer.step([&] {
        if (std::exchange(computed_for, -1) != weights_version(run)) run_again(run, optimizer, recompute);
        return loss();
      });
    } else if (!run.options.fused_optimizers || !try_fused_step(optimizer)) {
      optimizer.step(nullptr);
    }
  }
  run.training.phase = StepPhase::stepped;
  if (usable) call(run, FULMEN_HOOK(on_after_optimizer_step));
}

}  // namespace fulmen::detail
