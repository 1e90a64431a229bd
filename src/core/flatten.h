#pragma once

#include <string>
#include <utility>
#include <vector>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The leaves of nested dictionaries, with dotted names.
inline std::vector<std::pair<std::string, Value>> flatten(const Value& value, const std::string& name = {}) {
  if (!value.is<Value::Dict>()) return {{name, value}};
  std::vector<std::pair<std::string, Value>> leaves;
  for (const auto& [key, item] : value.as_dict()) {
    const std::string part = key.is<std::string>() ? key.as_string() : concat(key);
    for (auto& leaf : flatten(item, name.empty() ? part : concat(name, '.', part))) {
      leaves.push_back(std::move(leaf));
    }
  }
  return leaves;
}

}  // namespace fulmen::detail
