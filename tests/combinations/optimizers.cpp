#include "combinations/optimizers.h"

namespace fulmen::testing {
namespace {

double rate_of(const std::string& kind) {
  if (kind == "SGD") return 0.3;
  if (kind == "RMSprop") return 0.003;
  return kind.starts_with("Adam") ? 0.02 : 0.05;
}

template <class T>
std::shared_ptr<Scheduler> schedule(const typename T::Options& options) {
  return std::make_shared<T>(options);
}

std::shared_ptr<Scheduler> scheduler_of(const Choices& choices, double rate, const Context& ctx) {
  const OptimizerChoices& optimizer = choices.optimizer;
  const std::string& kind = optimizer.scheduler;
  if (kind == "StepLR") return schedule<StepLR>({.gamma = 0.7, .step_size = 2});
  if (kind == "MultiStepLR") return schedule<MultiStepLR>({.gamma = 0.5, .milestones = {1, 4}});
  if (kind == "ExponentialLR") return schedule<ExponentialLR>({.gamma = 0.9});
  if (kind == "LinearLR") return schedule<LinearLR>({});
  if (kind == "CosineAnnealingLR") return schedule<CosineAnnealingLR>({.t_max = 30});
  if (kind == "LambdaLR") {
    return std::make_shared<LambdaLR>([](std::int64_t step) { return step % 2 == 0 ? 1 : 0.5; });
  }
  if (kind == "OneCycleLR") {
    const bool countable = !choices.data.streams() || choices.data.loader == "endless stream";
    return schedule<OneCycleLR>({.cycle_momentum = optimizer.kind != "Adagrad" && optimizer.kind != "LBFGS",
                                 .max_lr = rate,
                                 .total_steps = countable ? ctx.estimated_stepping_batches() : 40});
  }
  require(kind == "plateau", "there is a scheduler called " + kind);
  return schedule<ReduceLROnPlateau>(
      {.factor = 0.7, .monitor = minimize(optimizer.monitor), .patience = 0, .threshold = 0.2});
}

}  // namespace

ScheduledOptimizer make_optimizer(const Choices& choices, const std::vector<torch::Tensor>& parameters,
                                  const Context& ctx) {
  const OptimizerChoices& chosen = choices.optimizer;
  const auto optimizer = optimizer_named(chosen.kind, parameters, rate_of(chosen.kind) * chosen.rate_factor);
  if (chosen.scheduler.empty()) return optimizer;
  std::shared_ptr<Scheduler> scheduler = scheduler_of(choices, optimizer->defaults().get_lr(), ctx);
  if (!chosen.warmup.empty()) {
    WarmupOptions warmup{.start_factor = 0.2};
    chosen.warmup == "steps" ? warmup.steps = 2 : warmup.epochs = 1;
    scheduler = std::make_shared<Warmup>(warmup, scheduler);
  }
  return {optimizer,
          scheduler,
          {.frequency = chosen.frequency,
           .interval = chosen.interval == "step" ? Interval::step : Interval::epoch}};
}

}  // namespace fulmen::testing
