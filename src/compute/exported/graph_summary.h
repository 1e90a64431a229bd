#pragma once

#include "compute/exported/program.h"

namespace fulmen::detail {

/// `ExportedModule::graph_summary`, as in "linear 2, tanh 1 (5f3a)". It leaves out what depends on the mode,
/// the sizes or the types of an export.
std::string summarize_graph(const ExportedProgram& program);

/// Those of its dropouts, which the summary leaves out.
std::vector<double> dropout_rates(const ExportedProgram& program);

}  // namespace fulmen::detail
