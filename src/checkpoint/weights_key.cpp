#include "checkpoint/weights_key.h"

#include <algorithm>
#include <array>
#include <sstream>

#include <fulmen/core/error.h>

#include "core/text.h"

namespace fulmen::detail {
namespace {

/// Whether there are tensors within, apart from those in an optimizer's state.
bool may_hold_weights(const Value& value) {
  if (value.is<Value::Dict>()) {
    return value.find("param_groups") == nullptr &&
           std::ranges::any_of(value.as_dict(), may_hold_weights, &Value::Dict::value_type::second);
  }
  const bool listed = value.is<Value::List>() || value.is<Value::Tuple>();
  return listed ? std::ranges::any_of(value.as_list(), may_hold_weights) : value.is<at::Tensor>();
}

/// Goes by whole words, as in "model_ema" and "best_acc1".
bool names_training_state(const std::string& name) {
  constexpr auto words = std::to_array<std::string_view>(
      {"acc",        "accuracy", "args", "best",      "config",     "ema", "epoch", "history",
       "loss",       "losses",   "lr",   "metric",    "metrics",    "opt", "optim", "optimizer",
       "optimizers", "random",   "rng",  "scheduler", "schedulers", "step"});
  std::string spaced = lower_case(name);
  std::ranges::replace_if(spaced, [](char c) { return c < 'a' || c > 'z'; }, ' ');
  std::istringstream parts(spaced);
  for (std::string part; parts >> part;) {
    if (std::ranges::count(words, part) > 0) return true;
  }
  return false;
}

/// Moves on to the entry `key`, unless that would leave a part of the model behind.
bool descend(FoundWeights& found, std::string_view key) {
  const Value* inner = found.weights->find(key);
  if (inner == nullptr || !inner->is<Value::Dict>() || !may_hold_weights(*inner)) return false;
  // No submodule is called "state_dict", so a lone tensor beside that key is no parameter.
  const bool whole_model = key.find("state") != std::string_view::npos;
  std::vector<std::string> others;
  for (const auto& [name, other] : found.weights->as_dict()) {
    if (&other == inner || !may_hold_weights(other)) continue;
    others.push_back(name.is<std::string>() ? name.as_string() : concat(name));
    if (!names_training_state(others.back()) && (other.is<Value::Dict>() || !whole_model)) return false;
  }
  found.weights = inner;
  found.passed_over.insert(found.passed_over.end(), others.begin(), others.end());
  return true;
}

}  // namespace

FoundWeights find_weights(const Value& contents) {
  const Value* state = contents.find("state_dict");
  if (state != nullptr && contents.find("pytorch-lightning_version") != nullptr) return {state};
  FoundWeights found{&contents};
  for (const char* usual :
       {"model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights"}) {
    if (!descend(found, usual)) continue;
    descend(found, "state_dict");  // As in {"model": {"state_dict": ...}}.
    break;
  }
  return found;
}

}  // namespace fulmen::detail
