#pragma once

#include "compute/exported/program.h"

namespace fulmen::detail {

/// Warns of each sign that a file does not hold all that its author expects.
void warn_of_pitfalls(const ExportedProgram& program, const std::string& file);

}  // namespace fulmen::detail
