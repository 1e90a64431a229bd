#pragma once

#include "train/loop/run.h"

namespace fulmen::detail {

enum class OnSignal : std::uint8_t { go_on, abandon };

/// One pass over the evaluation loaders: a validation, a test or a prediction, as the stage says. Returns
/// what it logged. If it gives up, it returns nothing, and leaves the run as it was before.
std::optional<Metrics> evaluate(Run& run, OnSignal on_signal = OnSignal::go_on);

/// Two parts of that, for a stepper's predictions.
void enter_evaluation_mode(Run& run);
void evaluation_step(Run& run, const char* name);

/// A few validation batches that leave no trace in the metrics or the generators.
void sanity_check(Run& run);

}  // namespace fulmen::detail
