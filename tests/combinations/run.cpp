#include "combinations/run.h"

#include <fstream>

#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/every_n_steps.h>
#include <fulmen/callbacks/finetuning.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>

#include "combinations/model.h"
#include "combinations/optimizers.h"

namespace fulmen::testing {
namespace {

TrainerOptions trainer_options(const Choices& choices) {
  const std::map<std::string, Precision> precisions = {{"fp32", Precision::fp32},
                                                       {"fp64", Precision::fp64},
                                                       {"bf16_true", Precision::bf16_true},
                                                       {"bf16_mixed", Precision::bf16_mixed},
                                                       {"fp16_mixed", Precision::fp16_mixed}};
  TrainerOptions options{.accelerator = choices.accelerator,
                         .compile = choices.compile,
                         .devices = static_cast<int>(choices.ranks),
                         .enable_checkpointing = false,
                         .fused_optimizers = choices.optimizer.fused,
                         .log_every_n_steps = choices.log_every_n_steps,
                         .logger = !choices.callbacks.checkpoints.empty(),
                         .max_epochs = choices.max_epochs,
                         .max_steps = choices.max_steps > 0 ? choices.max_steps : -1,
                         .min_epochs = choices.min_epochs,
                         .precision = precisions.at(choices.precision),
                         .run_name = "drawn",
                         .save_frozen_weights = choices.save_frozen_weights,
                         .shard = choices.shard ? Shard::optimizer : Shard::none,
                         .sync_batchnorm = choices.sync_batchnorm};
  if (!choices.model.manual) {
    options.accumulate_grad_batches = choices.accumulate;
    options.gradient_clip_algorithm = clip_algorithm(choices.optimizer);
    if (!choices.optimizer.clipping.empty()) options.gradient_clip_val = clip_limit;
  }
  if (choices.data.limit_batches > 0) options.limit_train_batches = batches(choices.data.limit_batches);
  if (choices.validation.empty()) options.limit_val_batches = batches(0);
  if (choices.validation == "second epoch") options.check_val_every_n_epoch = 2;
  if (choices.validation == "half epoch") options.val_check_interval = fraction(0.5);
  if (choices.validation.starts_with("batches")) options.val_check_interval = batches(choices.val_batches);
  if (choices.validation == "batches across epochs") options.check_val_every_n_epoch.reset();
  // So short a time has passed after every step.
  if (choices.validation == "clock") options.val_check_interval = std::chrono::nanoseconds(1);
  if (choices.remote) options.remote_dir = "file://" + fs::absolute("remote").string();
  return logged(options);
}

/// A metric of the training epoch is not there yet at a validation within the first.
std::optional<bool> at_epoch_end(const std::string& metric) {
  return metric == "train_loss_epoch" ? std::optional(true) : std::nullopt;
}

void add_checkpoint(Trainer& trainer, const CheckpointChoices& chosen) {
  ModelCheckpointOptions options{.background = chosen.background,
                                 .dirpath = chosen.dirpath,
                                 .filename = chosen.filename,
                                 .save_last = chosen.save_last,
                                 .save_on_train_epoch_end = at_epoch_end(chosen.monitor),
                                 .save_top_k = chosen.top_k,
                                 .save_weights_only = chosen.weights_only};
  if (chosen.every_n_steps > 0) options.every_n_train_steps = chosen.every_n_steps;
  if (!chosen.monitor.empty()) options.monitor = minimize(chosen.monitor);
  trainer.add<ModelCheckpoint>(options);
}

/// A request that has ended a run does not stop its resume, so this one notes the end and asks again.
void add_stop_request(Trainer& trainer, std::int64_t step) {
  const auto ask = [step](Context& ctx) {
    if (ctx.global_step() + 1 == step) ctx.request_stop();
  };
  const auto note_end = [](Context& ctx) {
    if (ctx.stop_reason() == StopReason::should_stop) std::ofstream("ended").flush();
  };
  const auto ask_again = [step](Context& ctx) {
    if (ctx.global_step() >= step && fs::exists("ended")) ctx.request_stop();
  };
  trainer.add<LambdaCallback>(
      {.on_before_optimizer_step = ask, .on_train_end = note_end, .on_train_start = ask_again});
}

void add_weight_callbacks(Trainer& trainer, const CallbackChoices& chosen) {
  if (chosen.finetuning) trainer.add<BackboneFinetuning>({.unfreeze_backbone_at_epoch = 1});
  if (chosen.periodic_steps > 0) {
    trainer.add<EveryNSteps>(
        {.action = [](Context& ctx) { ctx.model().named_parameters()["backbone.bias"].detach().mul_(0.9); },
         .rank_zero_only = chosen.periodic_on_rank_zero,
         .steps = chosen.periodic_steps});
  }
  if (chosen.averaging == "EMA") trainer.add<EMAWeightAveraging>({.decay = 0.7});
  if (chosen.averaging == "equal") {
    trainer.add<WeightAveraging>({.update_every_n_steps = 2, .update_starting_at_step = 1});
  }
  if (chosen.averaging == "SWA") {
    trainer.add<StochasticWeightAveraging>({.annealing_epochs = 2, .swa_epoch_start = 1, .swa_lr = 0.01});
  }
  if (!chosen.pruning.empty()) {
    trainer.add<ModelPruning>({.amount = 0.2,
                               .parameter_names = {"weight"},
                               .prune_on_train_epoch_end = chosen.pruning != "after validation",
                               .pruning_fn = chosen.pruning == "random" ? PruningFn::random_unstructured
                                                                        : PruningFn::l1_unstructured,
                               .use_lottery_ticket_hypothesis = chosen.pruning == "lottery"});
  }
}

void add_callbacks(Trainer& trainer, const Choices& choices) {
  const CallbackChoices& chosen = choices.callbacks;
  if (chosen.accumulation_factor > 0) {
    trainer.add<GradientAccumulationScheduler>(
        {.scheduling = {{1, choices.accumulate * chosen.accumulation_factor}, {2, choices.accumulate}}});
  }
  add_weight_callbacks(trainer, chosen);
  if (!chosen.lr_monitor.empty()) {
    trainer.add<LearningRateMonitor>(
        {.logging_interval = chosen.lr_monitor == "step" ? Interval::step : Interval::epoch});
  }
  if (chosen.spike_detection) trainer.add<SpikeDetection>({.rtol = 1e9});
  if (chosen.stop_at_step > 0) add_stop_request(trainer, chosen.stop_at_step);
  if (!chosen.early_stopping.empty()) {
    trainer.add<EarlyStopping>({.check_on_train_epoch_end = at_epoch_end(chosen.early_stopping),
                                .min_delta = 0.005,
                                .monitor = minimize(chosen.early_stopping),
                                .patience = 2});
  }
  for (const CheckpointChoices& checkpoint : chosen.checkpoints) add_checkpoint(trainer, checkpoint);
}

template <CallbackOrder Order>
struct Watcher : LambdaCallback {
  using LambdaCallback::LambdaCallback;
  CallbackOrder order() const override { return Order; }
};

template <class Batch>
Value fit_on(const Loader<Batch>& train, Trainer& trainer, const Choices& choices,
             const LambdaCallbackOptions& watch) {
  seed_everything(static_cast<std::uint64_t>(choices.seed));
  DrawnModel<Batch> model(choices);
  add_callbacks(trainer, choices);
  trainer.add<Watcher<CallbackOrder::ordinary>>(watch);
  trainer.add<Watcher<CallbackOrder::checkpoint>>(watch);
  // With no schedule, the rate is the program's, whatever an earlier leg had.
  if (choices.optimizer.scheduler.empty() && choices.callbacks.averaging != "SWA") {
    trainer.add<LambdaCallback>({.on_train_batch_start = [](Context& ctx) {
      const torch::optim::Optimizer& optimizer = ctx.optimizers()[0];
      require(optimizer.param_groups()[0].options().get_lr() == optimizer.defaults().get_lr(),
              "the rate is the given one");
    }});
  }
  const FitResult result = trainer.fit(model, train, validation_data(choices.data), {.ckpt_path = "last"});

  Value weights;
  for (const auto& item : state_dict(model)) weights[item.key()] = item->detach();
  weights["outside"] = model.final_outside;
  return Value::Dict{
      {"weights", weights}, {"history", to_value(model.history)}, {"result", to_value(result)}};
}

}  // namespace

Value fit_drawn(const Choices& choices, const LambdaCallbackOptions& watch) {
  Trainer trainer(trainer_options(choices));
  return choices.data.combined()
             ? fit_on(combined_training_data(choices.data), trainer, choices, watch)
             : fit_on(plain_training_data(choices.data, trainer), trainer, choices, watch);
}

}  // namespace fulmen::testing
