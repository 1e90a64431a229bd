// Where Fulmen's promises end.
#include "combinations/choices.h"

namespace fulmen::testing {
namespace {

/// Options that count batches, or look at one, mean something else when a batch is a whole group.
void count_in_groups(Choices& choices) {
  DataChoices& data = choices.data;
  data.drop_last = false;
  data.limit_batches *= choices.accumulate;
  choices.val_batches *= choices.accumulate;
  if (data.loader != "endless stream" &&
      (choices.validation.starts_with("batches") || choices.validation == "half epoch")) {
    choices.validation = "epoch";  // An epoch's short last group would shift the count.
  }
  if (choices.optimizer.monitor == "train_loss_step" && choices.optimizer.scheduler == "plateau") {
    choices.optimizer.scheduler = "ExponentialLR";
  }
  // A combined loader pairs batches, so parts of different sizes meet alike only if they fill each group.
  if (data.combined() && data.samples != data.second_samples) {
    const std::int64_t group = data.batch_size * choices.ranks * choices.accumulate;
    for (std::int64_t* size : {&data.samples, &data.second_samples}) {
      *size = (*size + group - 1) / group * group;
    }
  }
}

/// Whether rounding could tip a decision, or be magnified by the optimizer.
bool needs_fp64(const Choices& choices) {
  return choices.optimizer.kind != "SGD" || choices.optimizer.scheduler == "plateau" ||
         !choices.callbacks.pruning.empty() || !choices.callbacks.early_stopping.empty();
}

/// For a TPU, which has no float64.
void make_do_with_fp32(Choices& choices) {
  choices.precision = "fp32";
  choices.optimizer.kind = "SGD";
  if (choices.optimizer.scheduler == "plateau") choices.optimizer.scheduler = "ExponentialLR";
  choices.callbacks.pruning = choices.callbacks.early_stopping = "";
}

}  // namespace

Choices splittable(Choices choices) {
  choices.kills.clear();
  choices.callbacks.checkpoints.clear();
  choices.model.dropout = choices.model.overflow = false;
  choices.sync_batchnorm = true;
  if (choices.accelerator == "tpu") make_do_with_fp32(choices);
  if (choices.precision != "fp32" || needs_fp64(choices)) choices.precision = "fp64";
  // A stream's generator depends on the rank.
  if (choices.data.streams()) choices.data.noise = choices.data.replay = false;
  // These loaders shuffle and drop whole batches, and a budget of tokens cuts elsewhere when it is larger.
  if (choices.data.loader == "token buckets") choices.data.loader = "buckets";
  if (choices.data.loader == "buckets" || choices.data.loader == "listed")
    choices.data.drop_last = choices.data.shuffle = false;
  // Only a group that waits for more batches can find out that the stream has ended at the last step.
  if (choices.data.streams() && choices.data.loader != "endless stream" && choices.accumulate > 1)
    choices.max_steps = 0;
  // LBFGS magnifies rounding with each step, by 1e8 and more within a dozen.
  if (choices.optimizer.kind == "LBFGS") choices.max_steps = 3;
  // Under manual optimization, weighing the batches of a group is up to the model.
  if (choices.model.manual) choices.accumulate = 1;
  // Batch norm sees one batch of a group at a time.
  if (choices.model.batch_norm) choices.accumulate = 1;
  if (choices.accumulate > 1) count_in_groups(choices);
  if (choices.accumulate == 1 && choices.ranks == 1) {
    choices.ranks = 2;
    choices.data.samples *= 2;
    choices.data.second_samples *= 2;
  }
  return choices;
}

Choices merged(Choices choices) {
  choices.data.batch_size *= choices.ranks * choices.accumulate;
  choices.data.limit_batches /= choices.accumulate;
  choices.val_batches /= choices.accumulate;
  choices.ranks = choices.accumulate = 1;
  choices.model.recompute = false;
  return choices;
}

bool is_fair_refusal(const Choices& choices, const std::string& error) {
  // LibTorch's LBFGS takes one group of parameters only, and finetuning adds a second.
  return choices.callbacks.finetuning && choices.optimizer.kind == "LBFGS" &&
         error.find("LBFGS") != std::string::npos;
}

}  // namespace fulmen::testing
