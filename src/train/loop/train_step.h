#pragma once

#include "train/loop/run.h"

namespace fulmen::detail {

/// Runs a batch from `on_train_batch_start` to `on_train_batch_end`. `batch.total_samples` must be set.
void train_batch(Run& run, const RankBatch& batch);

/// Steps the optimizer for a group that the end of a stream has left unfinished. `before_hooks` runs before
/// `on_step_end`, or in any case.
void flush_gradients(Run& run, const std::function<void()>& before_hooks);

/// Before a backward pass: throws if the loss is not finite. Collective in a stepper.
void check_loss(Run& run, const at::Tensor& loss);

}  // namespace fulmen::detail
