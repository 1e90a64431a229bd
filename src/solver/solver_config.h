#pragma once

#include <fulmen/c/model.h>

namespace fulmen::detail {

/// The `replay` section.
struct ReplaySection {
  /// The samples that each rank draws for a step.
  std::int64_t batch_size = 32;
  /// The samples that each rank keeps. With 0, a step trains on those that it is given.
  std::int64_t capacity = 0;
  FULMEN_FIELDS(batch_size, capacity)
};

struct SolverSetup {
  Trainer trainer;
  RunOptions run;
  ReplaySection replay;
};

/// Reads a solver's config into `model` and a Trainer, and seeds LibTorch. Collective.
SolverSetup set_up_solver(SolverModel& model, const char* config_file,
                          const fulmen_communicator* communicator);

}  // namespace fulmen::detail
