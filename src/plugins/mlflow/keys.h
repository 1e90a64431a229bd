#pragma once

#include <string>

// The names of metrics and hyperparameters, with what MLflow refuses spelt in hex: "a,b" becomes "a_2C_b".
namespace fulmen::detail {

/// It keeps what some servers take and others do not: colons, and all that is beyond ASCII.
std::string mlflow_key(const std::string& name);
/// That key in a form that every server takes.
std::string plainest_key(const std::string& key);

}  // namespace fulmen::detail
