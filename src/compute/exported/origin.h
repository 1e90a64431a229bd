#pragma once

#include <map>
#include <string>

#include <nlohmann/json.hpp>

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// Reads what a node's metadata says of the Python code behind it. Adds the modules around that code whose
/// class is not one of `torch.nn`'s to `foreign_modules`, by name.
void read_origin(const nlohmann::json& metadata, Node& node,
                 std::map<std::string, std::string>& foreign_modules);

}  // namespace fulmen::detail
