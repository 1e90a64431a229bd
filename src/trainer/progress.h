#pragma once

#include <cstdint>

#include <fulmen/data/source.h>

namespace fulmen::detail {

/// What the fit loop does next. Checkpoints hold these numbers.
enum class Due : std::uint8_t {
  epoch_start = 0,
  batch = 1,
  /// What follows `on_train_batch_end`: the loggers' row, and a validation if one is owed.
  step_wrap_up = 2,
  /// What follows `on_train_epoch_end`: the loggers' row, and schedulers that follow a metric.
  epoch_wrap_up = 3,
};

/// Where a fit stands. It is the same on every rank, and all that the loop needs to go on after a resume.
struct Progress {
  Due due = Due::epoch_start;
  std::int64_t epoch = 0;
  std::int64_t global_step = 0;
  std::int64_t total_batches = 0;
  DataPosition position = {};
  /// Whether the epoch's data has run out.
  bool exhausted = false;

  std::int64_t accumulate = 1;
  /// Whether a hook has put that in place of the option.
  bool accumulate_was_set = false;
  /// Batches whose gradients wait for an optimizer step.
  std::int64_t pending_batches = 0;
  /// Whether the latest batch ended in one.
  bool stepped = false;

  bool validation_owed = false;
  /// `total_batches` at the latest validation.
  std::int64_t validated_at = -1;
  /// The step that loggers give to the next evaluation batch.
  std::int64_t evaluation_steps = 0;

  std::uint64_t seed = 0;
  double elapsed = 0;
  /// Whether a parameter has been replaced, so that shapes may differ from those of a new model.
  bool resized = false;

  FULMEN_FIELDS(due, epoch, global_step, total_batches, position, exhausted, accumulate, accumulate_was_set,
                pending_batches, stepped, validation_owed, validated_at, evaluation_steps, seed, elapsed,
                resized)
};

}  // namespace fulmen::detail
