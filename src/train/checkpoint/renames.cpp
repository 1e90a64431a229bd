#include "train/checkpoint/renames.h"

#include <algorithm>
#include <map>

#include <fulmen/core/messages.h>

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

NameSet with_new_names(const NameSet& old, const NewNames& names) {
  NameSet renamed;
  for (const std::string& name : old) renamed.insert(names.contains(name) ? names.at(name) : name);
  return renamed;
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

void follow_renames(const Checkpoint& before, Checkpoint& checkpoint) {
  const StateDict old = flatten_tensors(before.state_dict);
  const StateDict now = flatten_tensors(checkpoint.state_dict);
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

  if (Value& training = checkpoint.training_weights;
      !training.is_none() && training == before.training_weights) {
    training = with_new_keys(training, names, 0);
    if (!changed.empty()) {
      rank_zero_warn(concat("on_load_checkpoint has changed ", join(changed),
                            " in state_dict, which holds averaged weights; training goes on from "
                            "current_model_state, so change that too"));
    }
  }
  checkpoint.callbacks = with_new_keys(checkpoint.callbacks, names, 2);
  ResumeState& resume = checkpoint.resume;
  resume.weights = with_new_keys(resume.weights, names, 0);
  resume.frozen_parameters = with_new_names(resume.frozen_parameters, names);
  if (resume.given_frozen) resume.given_frozen = with_new_names(*resume.given_frozen, names);
  if (resume.given_evaluating)
    resume.given_evaluating = with_new_names(*resume.given_evaluating, module_names(names));
  resume.evaluating_modules = with_new_names(resume.evaluating_modules, module_names(names));
}

}  // namespace fulmen::detail
