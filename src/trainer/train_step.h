#pragma once

#include "trainer/run.h"

// One training batch, for `fit` and the stepper alike.
namespace fulmen::detail {

/// Calls `configure_optimizers`, and checks the result against the options.
void configure_optimizers(Run& run);

/// Runs a batch from `on_train_batch_start` to `on_train_batch_end`. `share.total_samples` must be set.
void train_batch(Run& run, const Share& share);

/// Steps the optimizer for a group that the end of a stream has left unfinished. `before_hooks` runs before
/// `on_step_end`, or in any case.
void flush_gradients(Run& run, const std::function<void()>& before_hooks);

/// After an exception: goes back to a point from which a resume does nothing twice and leaves nothing out.
/// Collective.
void rewind_failed_batch(Run& run);

/// Steps the schedulers of that interval whose turn it is: those that follow a metric, or the others.
void step_schedulers(Run& run, Interval interval, bool monitored);

}  // namespace fulmen::detail
