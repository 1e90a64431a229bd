#include <algorithm>
#include <cmath>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>
#include <fulmen/tuner/tuner.h>

#include "base/core/messages.h"
#include "base/core/random.h"
#include "base/formats/pickler.h"
#include "train/checkpoint/module_state.h"
#include "train/optim/parameters.h"

namespace fulmen::detail {
namespace {

/// Runs `trial` with a quiet Trainer, and puts the model back as it was, whatever happens.
void run_trial(TrainerOptions options, std::int64_t steps, ModelBase& model,
               const std::function<void(Trainer&)>& trial) {
  options.enable_checkpointing = options.enable_model_summary = options.enable_progress_bar = false;
  options.check_finite = options.logger = options.profiler = false;
  options.fast_dev_run = 0;
  options.limit_val_batches = batches(0);
  options.overfit_batches.reset();
  options.max_epochs = -1;
  options.max_steps = steps;
  options.max_time.reset();
  options.min_epochs = options.min_steps = std::nullopt;
  options.run_name.clear();

  const Value saved = deep_copy(
      Value::List{save_module(model), model.save_state(), RankState::save(model), global_random_state()});
  const MessageLevel level = set_message_level(MessageLevel::warning);
  set_message_level(std::max(level, MessageLevel::warning));
  std::vector<std::pair<at::Tensor, at::Tensor>> unowned;
  std::optional<at::Generator> on_device;
  at::Tensor its_state;
  const auto restore = [&] {
    if (on_device) on_device->set_state(its_state);
    for (const auto& [tensor, before] : unowned) tensor.set_data(before);
    set_message_level(level);
    model.zero_grad();
    restore_module(model, saved.as_list()[0]);
    model.load_state(saved.as_list()[1]);
    RankState::load(model, saved.as_list()[2]);
    set_global_random_state(saved.as_list()[3].as_tensor());
  };
  try {
    Trainer trainer(std::move(options));
    trainer.add<LambdaCallback>({.setup = [&](Context& ctx) {
      on_device = ctx.accelerator().generator(ctx.device());
      if (on_device) its_state = on_device->get_state();
    }});
    trainer.add<LambdaCallback>({.on_fit_start = [&](Context& ctx) {
      for (const at::Tensor& tensor : unowned_parameters(ctx.optimizers(), model)) {
        unowned.emplace_back(tensor, tensor.detach().clone());
      }
    }});
    trial(trainer);
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

class RateSweep : public Callback {
 public:
  RateSweep(const LrFindOptions& options, LrFindResult& result) : options_(options), result_(result) {
    register_state("losses", result.losses);
    register_state("rates", result.rates);
  }

  void on_before_optimizer_step(Context& ctx) override {
    const double share =
        static_cast<double>(ctx.global_step()) / static_cast<double>(options_.num_training - 1);
    rate_ = options_.min_lr * std::pow(options_.max_lr / options_.min_lr, share);
    for (const ScheduledOptimizer& entry : ctx.optimizers()) {
      for (auto& group : entry.optimizer->param_groups()) group.options().set_lr(rate_);
    }
  }

  void on_step_end(Context& ctx) override {
    const std::optional<double> measured = ctx.mean_loss();
    if (!measured) throw Error("lr_find needs training_step to return its loss");
    constexpr double memory = 0.98;
    average_ = std::lerp(*measured, average_, memory);
    const double loss = average_ / (1 - std::pow(memory, ctx.global_step()));
    result_.rates.push_back(rate_);
    result_.losses.push_back(loss);
    const double best = std::ranges::min(result_.losses);
    const auto limit = options_.early_stop_threshold;
    if (!std::isfinite(loss) || (limit && loss - best > (*limit - 1) * std::abs(best))) ctx.request_stop();
  }

 private:
  LrFindOptions options_;
  LrFindResult& result_;
  double rate_ = 0;
  double average_ = 0;
};

bool is_out_of_memory(const std::exception_ptr& exception) {
  const std::string message = describe(exception);
  return std::ranges::any_of(std::array{"out of memory", "can't allocate memory", "bad_alloc"},
                             [&](const char* sign) { return message.find(sign) != std::string::npos; });
}

}  // namespace

LrFindResult lr_find(const Trainer& trainer, ModelBase& model, const std::function<void(Trainer&)>& fit,
                     const LrFindOptions& options) {
  const OptionCheck check("lr_find");
  check.at_least(1, "early_stop_threshold", options.early_stop_threshold);
  check.above_zero("min_lr", options.min_lr);
  check.that(options.max_lr > options.min_lr, "max_lr", options.max_lr, "above min_lr");
  check.at_least(2, "num_training", options.num_training);

  LrFindResult result;
  run_trial(trainer.options(), options.num_training, model, [&](Trainer& trial) {
    trial.add<RateSweep>(options, result);
    fit(trial);
  });
  double steepest = 0;
  for (std::size_t i = 10; i + 1 < result.losses.size(); ++i) {
    const double slope = result.losses[i + 1] - result.losses[i - 1];
    if (slope < steepest) result.suggestion = result.rates[i];
    steepest = std::min(steepest, slope);
  }
  return result;
}

std::int64_t scale_batch_size(const Trainer& trainer, ModelBase& model,
                              const std::function<bool(Trainer&, std::int64_t)>& fit,
                              const ScaleBatchSizeOptions& options) {
  const OptionCheck check("scale_batch_size");
  check.at_least(1, "init_val", options.init_val);
  check.at_least(options.init_val, "max_val", options.max_val);
  check.at_least(1, "steps_per_trial", options.steps_per_trial);
  check.that(trainer.world_size() == 1 && trainer.options().strategy == Strategy::ddp, "the Trainer",
             "distributed", "one of a single process; the size that it finds holds for each rank");

  std::int64_t fits = 0;
  std::optional<std::int64_t> too_large;
  for (std::int64_t size = options.init_val; size > fits;) {
    bool more_data = true;
    try {
      run_trial(trainer.options(), options.steps_per_trial, model,
                [&](Trainer& trial) { more_data = fit(trial, size); });
      fits = size;
    } catch (...) {
      if (!is_out_of_memory(std::current_exception())) throw;
      too_large = size;
    }
    if (!more_data || (too_large && !options.bisect && fits > 0)) break;
    size = too_large ? std::midpoint(fits, *too_large) : std::min<std::int64_t>(size * 2, options.max_val);
  }
  if (fits == 0) throw Error("scale_batch_size: even one sample does not fit in memory");
  return fits;
}

}  // namespace fulmen::detail
