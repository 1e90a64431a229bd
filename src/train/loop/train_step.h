#pragma once

#include "train/loop/run.h"

namespace fulmen::detail {

/// Gives the loss of the current batch.
using LossOf = std::function<at::Tensor(Run&)>;
at::Tensor loss_of_training_step(Run& run);

/// Runs a batch from `on_train_batch_start` to `on_train_batch_end`. `batch.total_samples` must be set.
void train_batch(Run& run, const RankBatch& batch, const LossOf& loss_of);

/// Runs `work` as the model's part of the current batch. A rank that has no samples stays out, unless the
/// others reach a collective in theirs.
void call_training_step(Run& run, const std::function<void()>& work);

/// Steps the optimizer for a group that the end of a stream has left unfinished. `before_hooks` runs before
/// `on_step_end`, or in any case.
void flush_gradients(Run& run, const std::function<void()>& before_hooks);

/// Before a backward pass: throws if the loss is not finite. Collective in a stepper.
void check_loss(Run& run, const at::Tensor& loss);

}  // namespace fulmen::detail
