#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <torch/optim/optimizer.h>

#include <fulmen/core/fields.h>
#include <fulmen/core/metrics.h>
#include <fulmen/core/options.h>
#include <fulmen/core/value.h>

// Learning-rate schedules, with PyTorch's names, values and saved form.
namespace fulmen {

enum class Interval : std::uint8_t {
  /// Once an epoch.
  epoch,
  /// At each optimizer step.
  step,
};

/// Sets each parameter group's rate from its first rate and the number of steps so far. To write one,
/// override `apply`.
class Scheduler {
 public:
  virtual ~Scheduler() = default;

  /// Sets the first rates. The Trainer calls this.
  virtual void attach(torch::optim::Optimizer& optimizer);
  /// The Trainer calls this in its place, for an optimizer that has these `several` schedulers.
  static void attach_together(torch::optim::Optimizer& optimizer, const std::vector<Scheduler*>& several);
  /// Sets the rates of the present step, with `apply`. The Trainer calls this for a resume with another
  /// schedule.
  virtual void apply_to_groups();
  /// Moves on by one. The Trainer calls this too, except under manual optimization.
  void step(const Metrics& metrics = {});
  /// The steps that it has taken.
  std::int64_t steps() const { return steps_; }
  /// Under automatic optimization, the Trainer tells of each optimizer step and each epoch's end, before any
  /// `step` that is due then.
  virtual void count(Interval /*ended*/) {}

  /// Sets the options of one group for `step`, which counts from 0.
  virtual void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const = 0;

  /// The metric that the schedule follows, if any. `observe` gets its value before each `apply` but the
  /// first.
  virtual const Monitor* monitor() const { return nullptr; }
  /// Gets that metric's value.
  virtual void observe(double /*score*/) {}
  /// Whether the next step needs that metric. If so, the Trainer takes it only when there is a new value.
  virtual bool needs_score() const { return monitor() != nullptr; }

  /// When the Trainer steps it, unless `ScheduleOptions` says otherwise.
  virtual Interval default_interval() const { return Interval::epoch; }

  /// These save and restore it. Override both if yours has more state than its steps.
  virtual Value save_state() const;
  virtual void load_state(const Value& state);
  /// Adds to a saved parameter group what PyTorch's scheduler keeps there.
  virtual void save_group(Value& group, std::size_t index) const;

 protected:
  Scheduler() = default;
  Scheduler(const Scheduler&) = default;
  Scheduler& operator=(const Scheduler&) = default;

 private:
  torch::optim::Optimizer* optimizer_ = nullptr;
  std::vector<double> initial_rates_;
  std::int64_t steps_ = 0;
  /// The optimizer's other schedulers, and the rates that this one would give without them.
  std::vector<Scheduler*> others_;
  std::vector<double> own_rates_;
};

/// Multiplies the first rate by `factor(step)`.
class LambdaLR : public Scheduler {
 public:
  /// `factor` gets the count of steps, and scales the first rate.
  explicit LambdaLR(std::function<double(std::int64_t)> factor);
  void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const override;
  Value save_state() const override;

 private:
  std::function<double(std::int64_t)> factor_;
};

struct StepLROptions {
  /// What each drop multiplies the rate by.
  double gamma = 0.1;
  /// The steps between drops.
  Count step_size = 1;
};

/// Multiplies the rate by `gamma` every `step_size` steps.
class StepLR : public LambdaLR {
 public:
  using Options = StepLROptions;
  explicit StepLR(const Options& options);
};

struct MultiStepLROptions {
  /// What each drop multiplies the rate by.
  double gamma = 0.1;
  /// The steps at which it drops.
  std::vector<std::int64_t> milestones = {};
};

/// Multiplies the rate by `gamma` at each milestone.
class MultiStepLR : public LambdaLR {
 public:
  using Options = MultiStepLROptions;
  explicit MultiStepLR(const Options& options);
};

struct ExponentialLROptions {
  /// What each step multiplies the rate by.
  double gamma = 0.95;
};

/// Multiplies the rate by `gamma` at every step.
class ExponentialLR : public LambdaLR {
 public:
  using Options = ExponentialLROptions;
  explicit ExponentialLR(const Options& options);
};

struct LinearLROptions {
  /// The last rate, over the optimizer's.
  double end_factor = 1;
  /// The first rate, over the optimizer's.
  double start_factor = 1.0 / 3;
  /// The steps from the one to the other.
  Count total_iters = 5;
};

/// Moves the rate's factor in a straight line, then holds it.
class LinearLR : public LambdaLR {
 public:
  using Options = LinearLROptions;
  explicit LinearLR(const Options& options);
};

struct CosineAnnealingLROptions {
  /// The lowest rate.
  double eta_min = 0;
  /// The steps that it takes to reach `eta_min`. Required.
  Count t_max = 0;
};

class CosineAnnealingLR : public Scheduler {
 public:
  using Options = CosineAnnealingLROptions;
  explicit CosineAnnealingLR(const Options& options);
  void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const override;

 private:
  Options options_;
};

enum class Anneal : std::uint8_t {
  /// Along half a cosine.
  cos,
  /// Along a straight line.
  linear,
};

struct OneCycleLROptions {
  /// The shape of the rise and of the fall.
  Anneal anneal_strategy = Anneal::cos;
  /// The momentum at the highest rate.
  double base_momentum = 0.85;
  /// Whether momentum, or Adam's first beta, moves against the rate.
  bool cycle_momentum = true;
  /// The first rate is `max_lr` over this.
  double div_factor = 25;
  /// The last rate is the first over this.
  double final_div_factor = 1e4;
  /// The highest rate. Required.
  double max_lr = 0;
  /// The momentum at the start and at the end.
  double max_momentum = 0.95;
  /// The share of the steps in which the rate rises.
  double pct_start = 0.3;
  /// Required: usually `ctx.estimated_stepping_batches()`.
  Count total_steps = 0;
};

/// Raises the rate to `max_lr` and lowers it again. It steps with the optimizer by default.
class OneCycleLR : public Scheduler {
 public:
  using Options = OneCycleLROptions;
  explicit OneCycleLR(const Options& options);
  void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const override;
  Interval default_interval() const override { return Interval::step; }
  void save_group(Value& group, std::size_t index) const override;

 private:
  Options options_;
};

struct ReduceLROnPlateauOptions {
  /// Steps after a reduction in which bad scores are not counted.
  Count cooldown = 0;
  /// What a reduction multiplies the rate by.
  double factor = 0.1;
  /// No reduction goes below this.
  double min_lr = 0;
  /// The metric to watch. Required.
  std::optional<Monitor> monitor = std::nullopt;
  /// Steps without improvement that are let pass.
  Count patience = 10;
  /// The gain, relative to the best score, that counts as an improvement.
  double threshold = 1e-4;
};

/// Multiplies the rate by `factor` when a metric has stopped improving.
class ReduceLROnPlateau : public Scheduler {
 public:
  using Options = ReduceLROnPlateauOptions;
  explicit ReduceLROnPlateau(Options options);
  void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const override;
  const Monitor* monitor() const override { return &monitor_; }
  void observe(double score) override;
  Value save_state() const override;
  void load_state(const Value& state) override;

 private:
  Options options_;
  Monitor monitor_;
  double best_;
  std::int64_t bad_steps_ = 0;
  std::int64_t cooldown_left_ = 0;
  bool reducing_ = false;
};

struct WarmupOptions {
  /// The epochs in which the rate rises. Set this or `steps`.
  Count epochs = 0;
  /// The first rate, over the optimizer's.
  double start_factor = 0.01;
  /// The optimizer steps in which the rate rises.
  Count steps = 0;
};

/// Raises the rate in a straight line to where another schedule starts, then follows that from its step 0, at
/// its own interval. Without one, the rate then stays. Under manual optimization, it counts your calls of
/// `step`.
class Warmup : public Scheduler {
 public:
  using Options = WarmupOptions;

  explicit Warmup(const Options& options);
  template <std::derived_from<Scheduler> Then>
  Warmup(const Options& options, Then then) : Warmup(options, std::make_shared<Then>(std::move(then))) {}
  Warmup(const Options& options, std::shared_ptr<Scheduler> then);

  void attach(torch::optim::Optimizer& optimizer) override;
  void count(Interval ended) override;
  void apply(torch::optim::OptimizerOptions& group, double initial_lr, std::int64_t step) const override;
  const Monitor* monitor() const override { return then_->monitor(); }
  bool needs_score() const override;
  void observe(double score) override;
  Interval default_interval() const override { return then_->default_interval(); }
  Value save_state() const override;
  void load_state(const Value& state) override;

 private:
  struct Clock {
    /// The steps or the epochs of the warm-up so far, once the Trainer has told of any.
    std::optional<std::int64_t> elapsed;
    /// What `steps()` was when the other schedule took over.
    std::optional<std::int64_t> handed_over_at;
    /// Up to release 0.2, a warm-up counted in the other schedule's interval. Such a run goes on so.
    bool counts_own_steps = false;
    FULMEN_FIELDS(elapsed, handed_over_at, counts_own_steps)
  };

  std::int64_t length() const { return options_.epochs + options_.steps; }
  bool is_over() const;

  Options options_;
  std::shared_ptr<Scheduler> then_;
  Clock clock_;
};

}  // namespace fulmen
