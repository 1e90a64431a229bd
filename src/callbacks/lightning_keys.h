#pragma once

#include <optional>
#include <string>

#include <torch/types.h>

#include <fulmen/core/metrics.h>

// What Lightning expects of the state of a callback that it has too.
namespace fulmen::detail {

inline std::string monitor_key(const std::optional<Monitor>& monitor) {
  if (!monitor) return "'monitor': None, 'mode': 'min'";
  return concat("'monitor': '", monitor->name(), "', 'mode': '", monitor->maximizes() ? "max" : "min", "'");
}

inline at::Tensor score_tensor(double score) {
  return torch::scalar_tensor(score, torch::kDouble);
}

}  // namespace fulmen::detail
