#pragma once

#include "trainer/run.h"

// The way of logged and collected values: from a step, across ranks, to the board and the loggers.
namespace fulmen::detail {

/// Starts a batch, whose weight is its samples unless its step says otherwise.
void open_loss_weight(Run& run);
/// Adds the logged means that have waited for the weight.
void close_loss_weight(Run& run);

/// `Context::measurement`, without its exchange.
std::optional<Measurement> latest_measurement(const Run& run, std::string_view name);

/// Reduces what the book holds, empties it, and posts the results. Collective.
void publish(Run& run, EpochBook& book);

/// The results so far of the `Metric`s in a book, with those that are not scalars in `others`. Collective.
Tallies compute_metrics(Run& run, const EpochBook& book, Outputs& others);

/// Joins what the ranks have collected, and logs the evaluation's on-step values. Collective.
void publish_evaluation(Run& run);

/// Gives a row to the loggers, if there is anything in it, and empties it.
void write_row(Run& run, Tallies& row, std::int64_t step);
void write_row(Run& run, Tallies& row);

}  // namespace fulmen::detail
