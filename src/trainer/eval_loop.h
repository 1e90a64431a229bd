#pragma once

#include "trainer/run.h"

namespace fulmen::detail {

/// One pass over the evaluation loaders: a validation, a test or a prediction, as the stage says. Returns
/// what it logged.
Metrics evaluate(Run& run);

/// A few validation batches that leave no trace in the metrics or the generators.
void sanity_check(Run& run);

}  // namespace fulmen::detail
