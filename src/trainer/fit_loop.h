#pragma once

#include "trainer/run.h"
#include "trainer/session.h"

namespace fulmen::detail {

/// The whole fit, between `open_session` and `close_session`:
///
///     configure_optimizers, on_fit_start, the sanity check, on_train_start
///     until there is a reason to stop:
///       on_train_epoch_start
///       for each batch: on_train_batch_start ... on_train_batch_end, then a validation if one is due
///       on_train_epoch_end
///     on_train_end, on_fit_end
void fit(Run& run, Start start);

// Its parts, which a stepper calls as its owner goes.

void begin_fit(Run& run, const Start& start);
void begin_training(Run& run, const Start& start);
/// Each of these three does nothing unless it is due.
void begin_epoch(Run& run);
void wrap_up_step(Run& run);
void wrap_up_epoch(Run& run);
/// Agrees on the batch's size with the other ranks. Returns false if any has none. Collective.
bool agree_on_batch(Run& run, std::optional<Share>& share);
/// Ends an epoch whose last batch was not known to be the last.
void run_out_of_data(Run& run);
/// Calls `on_train_epoch_end`. An epoch that has data left counts as ended, but a resume goes on within it.
void end_epoch(Run& run);
void end_training(Run& run, StopReason reason);

}  // namespace fulmen::detail
