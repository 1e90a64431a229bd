#pragma once

#include <string>
#include <vector>

#include "compute/exported/program.h"

namespace fulmen::detail {

/// A size in a graph, which may depend on the sizes of its inputs.
struct Extent {
  /// What it was as the graph was made.
  std::int64_t example = 0;
  /// In SymPy's notation. It is empty if the size is fixed.
  std::string formula = {};
};

/// What a file says of a value. A number has one extent, which is that number.
struct Form {
  at::ScalarType type = at::kLong;
  std::vector<Extent> extents = {};
  /// As in `Operand`.
  std::vector<std::int64_t> dim_order = {};
};

/// The operators that a function has called.
struct Recording {
  Graph graph;
  /// One for each input of the graph, in the order of their kinds.
  std::vector<ExportedProgram::Input> inputs;
  /// One for each slot.
  std::vector<Form> forms;
};

}  // namespace fulmen::detail
