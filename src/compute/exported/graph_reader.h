#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// What a graph names, its inner graphs included.
struct GraphNotes {
  /// With any of these operators, it cannot run. The refused ones would reach beyond their tensors.
  std::set<std::string> missing;
  std::set<std::string> refused;
  /// The class of each module that is not one of `torch.nn`'s, and so may do anything in evaluation.
  std::map<std::string, std::string> foreign_modules;
};

/// Such nodes hold the device and the types of the export, which are free to change. They are not read.
inline constexpr const char* metadata_assertion = "torch.ops.aten._assert_tensor_metadata.default";

/// `namespaces` has those of the operators that are allowed beside ATen's.
Graph read_graph(const nlohmann::json& graph, const std::vector<std::string>& namespaces, GraphNotes& notes);

}  // namespace fulmen::detail
