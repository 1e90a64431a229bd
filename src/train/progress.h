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

/// Where a fit stands. The loops change it, and others read it. It is the same on every rank, and all that
/// the loops need to go on after a resume.
struct Progress {
  Due due = Due::epoch_start;
  std::int64_t epoch = 0;
  std::int64_t global_step = 0;
  std::int64_t total_batches = 0;
  DataPosition position = {};
  /// Whether the epoch's data has run out.
  bool exhausted = false;

  /// Whether the latest batch ended in an optimizer step.
  bool stepped = false;

  bool validation_owed = false;
  /// `total_batches` at the latest validation.
  std::int64_t validated_at = -1;
  /// The training time then, if validations go by the clock.
  double validated_seconds = 0;

  /// The fingerprint of the weights that it scored, or 0.
  std::int64_t validated_weights = 0;
  /// Whether `on_scores_recorded` is due.
  bool has_new_scores = false;

  std::uint64_t seed = 0;
  /// Set in a run that release 0.1 began, so that it keeps its order.
  bool shuffles_in_memory = false;
  /// Set in a run that release 0.2 or 0.1 began. Its batch norms keep to their ranks. Its streams count the
  /// rows of their first tensors, and end an epoch with the shortest. Even a checkpoint of weights alone says
  /// this, so it is saved apart.
  bool older_defaults = false;

  FULMEN_FIELDS(due, epoch, global_step, total_batches, position, exhausted, stepped, validation_owed,
                validated_at, validated_seconds, validated_weights, has_new_scores, seed, shuffles_in_memory)
};

}  // namespace fulmen::detail
