#pragma once

#include <fulmen/optim/optimizers.h>

// A resume takes an optimizer's options from the checkpoint, as schedulers and hooks have moved them. What
// the program now configures otherwise than it did is the user's change, and wins.
namespace fulmen::detail {

/// The options of each group, in their saved form.
Value::List configured_groups(torch::optim::Optimizer& optimizer);

/// Applies to the saved `groups` of an optimizer, and to the saved states of its `schedulers`, what differs
/// between the groups that were configured `then` and `now`. Returns whether anything does.
bool apply_changed_options(const Value::List& then, const Value::List& now, Value& groups,
                           Value::List& schedulers);

/// The rate that the schedule gives at its present step, from a first rate of 1. It is NaN for a schedule
/// that goes by the latest rate.
double scheduled_rate(const torch::optim::Optimizer& optimizer, const Scheduler& scheduler);

}  // namespace fulmen::detail
