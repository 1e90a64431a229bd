#pragma once

#include "trainer/run.h"

namespace fulmen::detail {

/// Why training should not go on from here, if it should not. It reads only what the ranks have settled.
std::optional<StopReason> reason_to_stop(Run& run);

/// Whether `min_epochs` and `min_steps` let a request through.
bool minimum_met(const Run& run);

std::string stop_message(const Run& run, StopReason reason);

}  // namespace fulmen::detail
