#pragma once

#include <fulmen/c/model.h>

namespace fulmen::detail {

/// The model that the config's `model`, `optimizer` and `scheduler` describe.
std::unique_ptr<SolverModel> file_solver_model();

}  // namespace fulmen::detail
