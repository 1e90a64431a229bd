#pragma once

#include "trainer/run.h"
#include "trainer/session.h"

// A run's state as a value, and back. docs/checkpoints.md describes the form.
namespace fulmen::detail {

inline constexpr std::int64_t format_version = 1;

/// The checkpoint of this moment, after `on_save_checkpoint`. It shares the live tensors, and only rank 0's
/// has the state of every rank. Collective.
Value take_snapshot(Run& run);
/// A copy of the state that the end of an epoch changes, for `take_snapshot` to use in its place. Collective.
Value take_cut(Run& run);

/// The weights, and what it takes to build a model for them.
Value without_resume_state(Value checkpoint);
/// That and all registered state.
Value for_evaluation(Value checkpoint);

/// A resume has three parts, since hooks that run on every start lie between them.
/// After `setup`: the weights, all registered state and, for a fit, the progress.
void restore_model(Run& run, Start& start);
/// After `on_fit_start`: the optimizers, the schedulers and the scaler.
void restore_optimization(Run& run, const Start& start);
/// After `on_train_start`: the generators, the metrics so far, and gradients that wait for a step.
void restore_moment(Run& run, const Start& start);

}  // namespace fulmen::detail
