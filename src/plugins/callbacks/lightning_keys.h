#pragma once

#include <optional>
#include <string>

#include <torch/types.h>

#include <fulmen/trainer/context.h>

// The saved state of the callbacks that follow a metric, in the form that Lightning expects.
namespace fulmen::detail {

inline std::string monitor_key(const std::optional<Monitor>& monitor) {
  if (!monitor) return "'monitor': None, 'mode': 'min'";
  return concat("'monitor': '", monitor->name(), "', 'mode': '", monitor->maximizes() ? "max" : "min", "'");
}

/// Takes a callback's state out of the checkpoint that an evaluation loads, so that it keeps that of its fit.
inline void keep_state_of_fit(Context& ctx, const std::string& key) {
  if (ctx.stage() == Stage::fit || ctx.checkpoint().find("callbacks") == nullptr) return;
  Value::Dict states = ctx.checkpoint().at("callbacks").as_dict();
  std::erase_if(states, [&](const auto& entry) { return entry.first.as_string().starts_with(key); });
  ctx.checkpoint()["callbacks"] = std::move(states);
}

inline at::Tensor score_tensor(double score) {
  return torch::scalar_tensor(score, torch::kDouble);
}

}  // namespace fulmen::detail
