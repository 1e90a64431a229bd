#include "train/checkpoint/renames.h"

#include <algorithm>
#include <map>

#include <fulmen/core/messages.h>

#include "base/core/snapshot.h"
#include "base/core/text.h"
#include "train/checkpoint/module_state.h"

namespace fulmen::detail {
namespace {

using NewNames = std::map<std::string, std::string>;

/// Renames the tensors in `value`, from `skipped` levels down.
Value with_new_keys(const Value& value, const NewNames& names, int skipped) {
  if (!value.is<Value::Dict>()) return value;
  Value::Dict entries;
  for (const auto& [key, item] : value.as_dict()) {
    const bool renamed =
        skipped <= 0 && item.is<at::Tensor>() && key.is<std::string>() && names.contains(key.as_string());
    entries.emplace_back(renamed ? Value(names.at(key.as_string())) : key,
                         with_new_keys(item, names, skipped - 1));
  }
  return entries;
}

void rename_items(Value& list, const NewNames& names) {
  Value::List items = list.as_list();
  for (Value& item : items) {
    if (const auto found = names.find(item.as_string()); found != names.end()) item = found->second;
  }
  list = std::move(items);
}

NewNames module_names(const NewNames& tensors) {
  NewNames modules;
  for (std::pair<std::string, std::string> names : tensors) {
    auto& [from, to] = names;
    while (from.find('.') != std::string::npos && to.find('.') != std::string::npos) {
      from.resize(from.rfind('.'));
      to.resize(to.rfind('.'));
      modules.try_emplace(from, to);
    }
  }
  return modules;
}

}  // namespace

void follow_renames(const Value& before, Value& checkpoint) {
  if (before.find("state_dict") == nullptr || checkpoint.find("state_dict") == nullptr) return;
  const StateDict old = flatten_tensors(before.at("state_dict"));
  const StateDict now = flatten_tensors(checkpoint.at("state_dict"));
  const auto holds = [](const StateDict& weights, const auto& item) {
    return weights.contains(item.key()) && weights[item.key()].is_same(*item);
  };
  NewNames names;
  std::vector<std::string> changed;
  for (const auto& item : now) {
    if (holds(old, item)) continue;
    const auto source = std::ranges::find_if(old, [&](const auto& other) {
      return other->is_same(*item) && !holds(now, other) && !names.contains(other.key());
    });
    source != old.end() ? void(names[source->key()] = item.key()) : changed.push_back(item.key());
  }

  const Value* training = checkpoint.find(training_weights_key);
  if (training != nullptr && before.find(training_weights_key) != nullptr &&
      *training == before.at(training_weights_key)) {
    checkpoint[training_weights_key] = with_new_keys(*training, names, 0);
    if (!changed.empty()) {
      rank_zero_warn(concat("on_load_checkpoint has changed ", join(changed),
                            " in state_dict, which holds averaged weights; training goes on from ",
                            training_weights_key, ", so change that too"));
    }
  }
  if (names.empty()) return;
  if (const Value* states = checkpoint.find("callbacks")) {
    checkpoint["callbacks"] = with_new_keys(*states, names, 2);
  }
  if (lookup(checkpoint, "fulmen").find("resume") == nullptr) return;
  Value& resume = checkpoint["fulmen"]["resume"];
  if (const Value* weights = resume.find("weights")) resume["weights"] = with_new_keys(*weights, names, 0);
  if (resume.find("progress") == nullptr) return;
  rename_items(resume["frozen_parameters"], names);
  rename_items(resume["evaluating_modules"], module_names(names));
}

}  // namespace fulmen::detail
