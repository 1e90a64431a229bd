#pragma once

#include <fulmen/trainer/options.h>

#include "distributed/launch/job_plan.h"
#include "distributed/transport/watchdog.h"

namespace fulmen::detail {

/// Throws for a bad option. In the result, shorthands are spelt out, and a limit of -1 is no limit.
TrainerOptions resolve_options(TrainerOptions options);

inline bool is_zero(const std::optional<BatchAmount>& amount) {
  return amount == batches(0) || amount == fraction(0);
}

JobRequest job_request(const TrainerOptions& options);
JobSettings job_settings(const TrainerOptions& options);

}  // namespace fulmen::detail
