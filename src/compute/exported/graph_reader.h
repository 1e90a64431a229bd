#pragma once

#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// The operators that a file names and cannot have.
struct UnusableOperators {
  std::set<std::string> missing;
  /// They would reach beyond their tensors.
  std::set<std::string> refused;
};

/// `namespaces` has those of the operators that are allowed beside ATen's. The graph cannot run if it has
/// added to `unusable`.
Graph read_graph(const nlohmann::json& graph, const std::vector<std::string>& namespaces,
                 UnusableOperators& unusable);

}  // namespace fulmen::detail
