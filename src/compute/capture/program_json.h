#pragma once

#include <functional>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "compute/exported/archive.h"

// Finds the way around a program, as a file has it.
namespace fulmen::detail {

/// Calls `visit` on the name of each tensor and number in some arguments, but not within inner graphs.
inline void for_each_name(nlohmann::json& arguments, const std::function<void(nlohmann::json&)>& visit) {
  if (!arguments.is_structured() || arguments.contains("as_graph")) return;
  if (arguments.size() == 1 && (arguments.contains("name") || arguments.contains("as_name"))) {
    visit(arguments.front());
    return;
  }
  for (nlohmann::json& part : arguments) for_each_name(part, visit);
}

/// The places of the user's tensors and numbers among the graph's inputs.
inline std::vector<std::size_t> user_inputs(const nlohmann::json& module) {
  std::vector<std::size_t> places;
  for (std::size_t i = 0; const nlohmann::json& spec : module.at("signature").at("input_specs")) {
    const nlohmann::json& input = module.at("graph").at("inputs").at(i);
    if (spec.contains("user_input") && (input.contains("as_tensor") || is_free_number(input)))
      places.push_back(i);
    ++i;
  }
  return places;
}

/// The entry of `tensor_values` for an argument, or null if that is no tensor.
inline const nlohmann::json* meta_for(const nlohmann::json& argument, const nlohmann::json& graph) {
  if (!argument.contains("as_tensor")) return nullptr;
  return &graph.at("tensor_values").at(argument.front().at("name").get<std::string>());
}

}  // namespace fulmen::detail
