#pragma once

#include <concepts>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <torch/optim/optimizer.h>

#include <fulmen/optim/schedulers.h>

namespace fulmen {

struct ScheduleOptions {
  /// The scheduler steps every this many epochs or optimizer steps of the run.
  Count frequency = 1;
  /// By default the epoch, except for `OneCycleLR`.
  std::optional<Interval> interval = std::nullopt;
};

namespace detail {

/// A `Base`, given by value or by smart pointer.
template <class T, class Base>
concept Holds = std::derived_from<T, Base> || std::convertible_to<T, std::shared_ptr<Base>>;

template <class Base, Holds<Base> T>
std::shared_ptr<Base> share(T held) {
  if constexpr (std::derived_from<T, Base>) {
    return std::make_shared<T>(std::move(held));
  } else {
    return held;
  }
}

}  // namespace detail

/// An optimizer of your own that gives its state in PyTorch's form, so that PyTorch can go on from a
/// checkpoint.
class CustomOptimizer : public torch::optim::Optimizer {
 public:
  using torch::optim::Optimizer::Optimizer;

  /// What a checkpoint calls its kind, such as "Adam". A resume refuses the state of another kind.
  virtual std::string name() const = 0;
  /// A dictionary of "state" and "param_groups", as from `torch.optim.Optimizer.state_dict`.
  virtual Value state_dict() const = 0;
  /// Takes what `state_dict` has given.
  virtual void load_state_dict(const Value& saved) = 0;

  /// Whether `step` may call its closure. If not, it gets none, and a step need not wait for the loss.
  virtual bool needs_closure() const { return true; }
  /// Automatic optimization calls this before the first backward pass of each step.
  virtual void clear_gradients() { zero_grad(); }
};

/// A scheduler, and when it steps.
struct Schedule {
  /// Takes a scheduler, or a shared pointer to one.
  template <detail::Holds<Scheduler> S>
  Schedule(S given, ScheduleOptions when = {})
      : scheduler(detail::share<Scheduler>(std::move(given))), timing(when) {}

  /// What sets the rate.
  std::shared_ptr<Scheduler> scheduler;
  /// When it steps.
  ScheduleOptions timing;
};

/// An optimizer and its schedulers. Each of several scales the first rate as it would alone, and those
/// factors multiply.
struct ScheduledOptimizer {
  /// Takes an optimizer or a shared pointer to one, and its schedulers.
  template <detail::Holds<torch::optim::Optimizer> O>
  ScheduledOptimizer(O given, std::vector<Schedule> all = {})
      : optimizer(detail::share<torch::optim::Optimizer>(std::move(given))), schedules(std::move(all)) {
    std::erase_if(schedules, [](const Schedule& schedule) { return !schedule.scheduler; });
  }

  template <detail::Holds<torch::optim::Optimizer> O, detail::Holds<Scheduler> S>
  ScheduledOptimizer(O given, S scheduler, ScheduleOptions when = {})
      : ScheduledOptimizer(std::move(given), std::vector{Schedule(std::move(scheduler), when)}) {}

  /// What steps the weights.
  std::shared_ptr<torch::optim::Optimizer> optimizer;
  /// Its schedulers, whose factors multiply.
  std::vector<Schedule> schedules;
};

/// What `configure_optimizers` returns:
///
///     return torch::optim::Adam(parameters());
///     return {torch::optim::SGD(parameters(), 0.1), fulmen::StepLR({.step_size = 30})};
///     return {{std::move(generator), warmup, {.interval = fulmen::Interval::step}}, std::move(critic)};
///     return {fulmen::ScheduledOptimizer(std::move(adam), {{decay}, {plateau}})};
class Optimizers {
 public:
  Optimizers() = default;
  /// Several optimizers, or one, with or without a scheduler.
  Optimizers(std::initializer_list<ScheduledOptimizer> several) : entries_(several) {}
  Optimizers(std::vector<ScheduledOptimizer> several) : entries_(std::move(several)) {}

  template <detail::Holds<torch::optim::Optimizer> O>
  Optimizers(O optimizer) : entries_{ScheduledOptimizer(std::move(optimizer))} {}

  template <detail::Holds<torch::optim::Optimizer> O, detail::Holds<Scheduler> S>
  Optimizers(O optimizer, S scheduler, ScheduleOptions timing = {})
      : entries_{ScheduledOptimizer(std::move(optimizer), std::move(scheduler), timing)} {}

  /// Throws if there is no such optimizer.
  torch::optim::Optimizer& operator[](std::size_t index) const;
  /// The scheduler number `which` of the optimizer at `index`. Throws if there is none.
  Scheduler& scheduler(std::size_t index = 0, std::size_t which = 0) const;

  /// These count and list the optimizers.
  std::size_t size() const { return entries_.size(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  std::vector<ScheduledOptimizer> entries_;
};

}  // namespace fulmen
