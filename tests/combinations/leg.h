#pragma once

#include <array>

#include "combinations/choices.h"
#include "support/subjects.h"

namespace fulmen::testing {

/// A signal for all processes of a leg, at one rank's hook call of that number. The first call is 1.
struct Kill {
  std::int64_t call = 0;
  std::int64_t rank = 0;
  int signal = 0;
  /// In place of a signal: a weight becomes NaN at the first batch after that step.
  std::int64_t nan_at_step = 0;
};

/// What the ranks count, in memory that outlasts them.
struct LegCounts {
  std::array<std::int64_t, 3> hook_calls = {};
  bool resumed = false;
  bool signalled = false;
  bool spoilt = false;
};

struct Leg {
  LegCounts counts;
  /// Empty if the leg has either finished or died of its kill.
  std::string error;
  /// What `fit_drawn` returned, if it did.
  Value outcome;
};

/// Runs `fit_drawn` in `folder`, in processes of its own. None of them is left when it returns.
Leg run_leg(const Choices& choices, const fs::path& folder, const Kill& kill = {});

}  // namespace fulmen::testing
