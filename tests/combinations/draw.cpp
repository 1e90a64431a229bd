#include <algorithm>
#include <random>

#include "base/core/environment.h"
#include "combinations/choices.h"

namespace fulmen::testing {
namespace {

/// It avoids the standard distributions, whose results differ between libraries.
class Dice {
 public:
  explicit Dice(std::int64_t seed) : engine_(static_cast<std::uint64_t>(seed)) {}

  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(most - least + 1));
  }
  bool one_in(std::int64_t count) { return between(1, count) == 1; }
  std::string one_of(const std::vector<std::string>& names) { return names[engine_() % names.size()]; }

 private:
  std::mt19937_64 engine_;
};

/// An epoch has three batches at least, which the validation intervals and the accumulation rely on.
DataChoices draw_data(Dice& dice, std::int64_t ranks) {
  DataChoices data;
  data.loader = dice.one_of({"tensor", "tensor", "dataset", "dataset", "weighted", "max_size_cycle",
                             "min_size", "finite stream", "ragged stream", "endless stream"});
  data.batch_size = dice.between(1, 3);
  const std::int64_t whole = data.batch_size * ranks;
  const auto size = [&] {
    const std::int64_t batches = dice.between(4, 7);
    return (whole * batches) - (dice.one_in(3) ? 0 : dice.between(0, whole - 1));
  };
  data.samples = size();
  data.second_samples = dice.one_in(3) ? data.samples : size();
  data.drop_last = dice.one_in(data.combined() ? 2 : 5);
  data.limit_batches = dice.one_in(data.loader == "endless stream" ? 2 : 6) ? dice.between(3, 5) : 0;
  data.noise = dice.one_in(2);
  data.shuffle = !dice.one_in(4);
  data.val_samples = dice.between(1, 7);
  data.workers = dice.between(0, 2);
  return data;
}

ModelChoices draw_model(Dice& dice, const std::string& precision) {
  return {.batch_norm = dice.one_in(4),
          .dropout = dice.one_in(2),
          .loss_weights = dice.one_in(4),
          .manual = dice.one_in(5),
          .outside_tensor = dice.one_in(6),
          .overflow = precision == "fp16_mixed" && dice.one_in(2),
          .tied_weights = dice.one_in(5)};
}

std::string draw_epoch_metric(Dice& dice, const Choices& choices) {
  return choices.validation.empty() || dice.one_in(4) ? "train_loss_epoch" : "val_loss";
}

OptimizerChoices draw_optimizer(Dice& dice, const Choices& choices) {
  OptimizerChoices optimizer;
  optimizer.clipping = dice.one_of({"", "", "norm", "value"});
  optimizer.frequency = dice.one_in(3) ? dice.between(2, 3) : 1;
  optimizer.fused = !dice.one_in(3);
  optimizer.interval = dice.one_of({"epoch", "step"});
  optimizer.kind = dice.one_of({"SGD", "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS"});
  optimizer.monitor = optimizer.interval == "step" ? "train_loss_step" : draw_epoch_metric(dice, choices);
  optimizer.scheduler = dice.one_of({"", "", "StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "LambdaLR",
                                     "CosineAnnealingLR", "OneCycleLR", "plateau", "plateau"});
  optimizer.warmup = dice.one_of({"", "", "", "", "epochs", "steps"});
  return optimizer;
}

std::vector<CheckpointChoices> draw_checkpoints(Dice& dice, const Choices& choices) {
  std::vector<CheckpointChoices> all;
  for (std::int64_t left = dice.between(1, 3); left > 0; --left) {
    CheckpointChoices one;
    one.background = dice.one_in(2);
    one.dirpath = dice.one_of({"", "", "saved"});
    one.every_n_steps = dice.one_in(2) ? dice.between(1, 4) : 0;
    one.filename = dice.one_of({"{epoch}-{step}", "{step}", "best"});
    if (dice.one_in(2)) one.monitor = dice.one_in(4) ? "train_loss_step" : draw_epoch_metric(dice, choices);
    one.save_last = dice.one_in(2);
    one.top_k = dice.one_in(6) ? -1 : dice.between(one.save_last ? 0 : 1, one.monitor.empty() ? 1 : 3);
    one.weights_only = !all.empty() && dice.one_in(2);  // The first is there to resume from.
    // Fulmen refuses two whose state would have the same key.
    const auto same_key = [&](const CheckpointChoices& other) {
      return other.monitor == one.monitor && other.every_n_steps == one.every_n_steps;
    };
    if (std::ranges::none_of(all, same_key)) all.push_back(one);
  }
  return all;
}

// The monitors of throughput and of devices stay out, as what they log differs from run to run.
CallbackChoices draw_callbacks(Dice& dice, const Choices& choices) {
  return {
      .accumulation_factor = dice.one_in(5) ? dice.between(2, 3) : 0,
      .averaging = dice.one_in(3) ? dice.one_of({"EMA", "equal", "SWA"}) : "",
      .checkpoints = draw_checkpoints(dice, choices),
      .early_stopping = dice.one_in(5) ? draw_epoch_metric(dice, choices) : "",
      .finetuning = dice.one_in(5),
      .lr_monitor = dice.one_of({"", "epoch", "step"}),
      .periodic_on_rank_zero = dice.one_in(2),
      .periodic_steps = dice.one_in(5) ? dice.between(1, 4) : 0,
      .pruning = dice.one_in(5) ? dice.one_of({"magnitude", "lottery", "random", "after validation"}) : "",
      .spike_detection = dice.one_in(6),
      .stop_at_step = dice.one_in(5) ? dice.between(3, 8) : 0};
}

std::vector<KillChoices> draw_kills(Dice& dice, std::int64_t ranks) {
  std::vector<KillChoices> kills(dice.one_in(3) ? 2 : 1);
  for (KillChoices& kill : kills) {
    // Much happens in a run's last few hooks.
    kill = {.percent = dice.between(dice.one_in(4) ? 90 : 0, 100),
            .rank = dice.between(0, ranks - 1),
            .signal = dice.one_in(4) ? "SIGTERM" : "SIGKILL"};
  }
  return kills;
}

/// Takes out what Fulmen refuses, and what would never end.
void make_acceptable(Choices& choices) {
  if (choices.accelerator == "tpu") {
    if (choices.precision == "fp64" || choices.precision == "fp16_mixed") choices.precision = "fp32";
    choices.model.overflow = choices.model.outside_tensor = false;  // That tensor is made on the CPU.
  }
  if (choices.optimizer.kind == "LBFGS") {  // It runs each batch several times.
    choices.accumulate = 1;
    choices.shard = false;
    choices.callbacks.accumulation_factor = 0;
    if (choices.precision == "fp16_mixed") choices.precision = "fp32";
    choices.model.overflow = false;
    choices.callbacks.spike_detection = false;  // Without a line search, its loss may really spike.
  }
  if (choices.model.manual) choices.callbacks.accumulation_factor = 0;  // The model accumulates by itself.
  if (choices.data.streams() && choices.validation == "half epoch") choices.validation = "batches";
  if (choices.data.loader == "endless stream" && choices.data.limit_batches == 0) {
    if (choices.max_steps == 0) choices.max_steps = 9;
    if (!choices.validation.empty()) choices.validation = "batches";
  }
}

}  // namespace

Choices draw(std::int64_t seed) {
  Dice dice(seed);
  Choices choices;
  choices.seed = seed;
  choices.accelerator = detail::variable("FULMEN_ACCELERATOR").value_or("cpu");
  choices.ranks = dice.between(1, 3);
  if (choices.accelerator == "tpu" && choices.ranks == 3) choices.ranks = 2;  // No slice has three chips.
  choices.accumulate = dice.one_in(2) ? dice.between(2, 3) : 1;
  choices.log_every_n_steps = dice.between(1, 3);
  choices.max_epochs = dice.between(2, 4);
  choices.max_steps = dice.one_in(4) ? dice.between(3, 12) : 0;
  choices.min_epochs = dice.one_in(6) ? 2 : 0;
  choices.precision = dice.one_of({"fp32", "fp32", "fp32", "fp64", "bf16_true", "bf16_mixed", "fp16_mixed"});
  choices.val_batches = dice.between(2, 3);
  choices.validation =
      dice.one_of({"", "epoch", "epoch", "second epoch", "half epoch", "batches", "batches across epochs"});
  choices.data = draw_data(dice, choices.ranks);
  choices.model = draw_model(dice, choices.precision);
  choices.optimizer = draw_optimizer(dice, choices);
  choices.callbacks = draw_callbacks(dice, choices);
  choices.kills = draw_kills(dice, choices.ranks);
  choices.compile = dice.one_in(2);
  choices.model.exported = dice.one_in(3);
  if (!choices.data.combined() && !choices.data.streams() && dice.one_in(2)) {
    choices.data.loader = dice.one_of({"buckets", "listed", "token buckets"});
  }
  choices.model.recompute = dice.one_in(3);
  choices.save_frozen_weights = dice.one_in(2);
  choices.shard = dice.one_in(2);
  choices.data.replay = choices.data.streams() && dice.one_in(2);
  if (choices.data.replay) choices.data.workers = 0;  // A thread would run ahead of the checkpoint.
  choices.remote = dice.one_in(3);
  if (choices.validation == "epoch" && dice.one_in(3)) choices.validation = "clock";
  choices.model.complex_weights = dice.one_in(3);
  choices.sync_batchnorm = !dice.one_in(4);
  choices.earlier_steps = dice.one_in(4) ? 2 : 0;
  choices.nan_at_step = dice.one_in(4) ? dice.between(2, 9) : 0;
  choices.loses_disk = choices.remote && dice.one_in(2);
  choices.model.images = dice.one_in(3) && choices.accelerator == "cpu";
  make_acceptable(choices);
  return choices;
}

Choices earlier_leg(Choices choices) {
  choices.max_steps = choices.earlier_steps;
  choices.optimizer.rate_factor = 0.5;
  choices.optimizer.clipping = choices.optimizer.clipping.empty() ? "norm" : "";
  choices.log_every_n_steps = 1;
  choices.compile = !choices.compile;
  choices.shard = !choices.shard && choices.optimizer.kind != "LBFGS";
  return choices;
}

}  // namespace fulmen::testing
