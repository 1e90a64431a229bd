#include "train/checkpoint/module_state.h"

#include <iomanip>

#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "base/core/binary.h"
#include "base/core/buffer_rules.h"
#include "base/core/conversion.h"
#include "base/core/text.h"
#include "base/formats/tensors.h"

namespace fulmen::detail {
namespace {

/// Gathers either the `state_dict`, or the `local` buffers that it leaves out.
void gather_state(const torch::nn::Module& module, const std::string& prefix, bool local,
                  Value::Dict& state) {
  const NameSet& local_names = buffer_rules_of(module).local_buffers;
  for (const auto& own : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& item : own) {
      if (local_names.contains(item.key()) == local) state.emplace_back(prefix + item.key(), item.value());
    }
  }
  for (const auto& child : module.named_children()) {
    gather_state(*child.value(), prefix + child.key() + ".", local, state);
  }
}

void gather_tensors(const Value& value, std::string& name, StateDict& tensors) {
  const auto enter = [&](const std::string& part, const Value& item) {
    const std::size_t length = name.size();
    gather_tensors(item, name.append(length > 0 ? "." : "").append(part), tensors);
    name.resize(length);
  };
  if (value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) enter(plain_text(key), item);
  } else if (value.is<Value::List>() || value.is<Value::Tuple>()) {
    for (std::size_t i = 0; const Value& item : value.as_list()) enter(std::to_string(i++), item);
  } else if (value.is<at::Tensor>()) {
    if (!tensors.contains(name)) tensors.insert(name, value.as_tensor());
    if (!tensors[name].is_same(value.as_tensor())) {
      throw Error("two tensors have the name ", std::quoted(name), "; rename one");
    }
  }
}

/// A copy would drop the imaginary part of a complex number, and cannot convert packed bits at all.
bool converts(at::ScalarType from, at::ScalarType to) {
  return from == to ||
         (!is_packed(from) && !is_packed(to) && (!c10::isComplexType(from) || c10::isComplexType(to)));
}

struct Matches {
  /// Each of the module's tensors that has a match, and that match.
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  LoadReport report;
  /// For messages.
  std::vector<std::string> misshapen;
  std::vector<std::string> conflicts;
  /// The names of tied weights whose values give way to those of a later name.
  std::vector<std::string> overridden;
};

void expect_values_to_fit(const std::string& name, const at::Tensor& given, const at::Tensor& own) {
  const at::Tensor spoilt = first_spoilt_value(given, own.scalar_type());
  if (!spoilt.defined()) return;
  throw Error("the weight ", std::quoted(name), " holds ", spoilt.item(), ", which the model's ",
              tensor_text(own), " cannot hold; give that tensor the type ",
              c10::getDtypeNames(given.scalar_type()).first);
}

/// Finds the match of the one tensor in `own` that has these names.
void match(const std::vector<std::string>& names, const StateDict& own, const StateDict& weights,
           LoadRules rules, Matches& found) {
  std::vector<std::string> usable;
  std::vector<std::string> absent;
  for (const std::string& name : names) {
    const at::Tensor* given = weights.find(name);
    const bool same_shape = given != nullptr && given->sizes() == own[name].sizes();
    if (given == nullptr) {
      absent.push_back(name);
    } else if (rules.resizes || (same_shape && converts(given->scalar_type(), own[name].scalar_type()))) {
      usable.push_back(name);
    } else {
      found.report.misshapen.push_back(name);
      found.misshapen.push_back(
          same_shape ? concat(name, " (", tensor_text(*given), " for ", tensor_text(own[name]), ")")
                     : concat(name, " (", given->sizes(), " for ", own[name].sizes(), ")"));
    }
  }
  if (usable.empty()) {
    found.report.missing.insert(found.report.missing.end(), absent.begin(), absent.end());
    return;
  }
  const at::Tensor& given = weights[usable.back()];
  if (!rules.resizes) expect_values_to_fit(usable.back(), given, own[usable.back()]);
  for (const std::string& name : usable) {
    if (weights[name].is_same(given) || Value(weights[name]) == Value(given)) continue;
    found.overridden.push_back(name);
    found.conflicts.push_back(concat(name, " and ", usable.back()));
  }
  for (const std::string& name : names) found.pairs.emplace_back(own[name], given);
}

/// For tensors that keep their shapes. Those that share their memory still do afterwards.
void take_on_types(const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs) {
  std::map<at::ScalarType, std::vector<at::Tensor>> by_type;
  for (const auto& [tensor, given] : pairs) {
    if (given.sizes() == tensor.sizes() && given.dtype() != tensor.dtype())
      by_type[given.scalar_type()].push_back(tensor);
  }
  for (const auto& [type, tensors] : by_type) {
    convert_in_place(tensors,
                     [to = type](const at::Tensor& tensor) { return torch::zeros_like(tensor, to); });
  }
}

/// Throws if the rules want a better fit.
void check_matches(const Matches& found, LoadRules rules) {
  std::string faults;
  if (!found.report.missing.empty()) faults += "; missing: " + join(found.report.missing);
  if (!found.report.unexpected.empty()) faults += "; unexpected: " + join(found.report.unexpected);
  if (!found.misshapen.empty()) faults += "; misshapen: " + join(found.misshapen);
  if (!found.conflicts.empty()) {
    faults += "; tied in the model, but given different values: " + join(found.conflicts);
  }
  if (rules.strict && !faults.empty()) throw Error("the weights do not fit the model", faults);
  if (!found.conflicts.empty()) {
    rank_zero_warn(concat("tied weights are given different values, of which the last is loaded: ",
                          join(found.conflicts), "; untie them, or pass one over with rename"));
  }
}

}  // namespace

Value module_state(const torch::nn::Module& module) {
  if (const auto* custom = dynamic_cast<const CustomStateDict*>(&module)) return custom->state_dict();
  Value::Dict state;
  gather_state(module, "", /*local=*/false, state);
  return state;
}

Value local_buffers(const torch::nn::Module& module) {
  Value::Dict state;
  gather_state(module, "", /*local=*/true, state);
  return state;
}

void load_local_buffers(const torch::nn::Module& module, const Value& saved) {
  const Value own = local_buffers(module);
  const torch::NoGradGuard no_grad;
  for (const auto& [name, buffer] : own.as_dict()) {
    const Value* given = saved.find(name.as_string());
    if (given == nullptr || given->as_tensor().sizes() != buffer.as_tensor().sizes()) continue;
    buffer.as_tensor().copy_(given->as_tensor());
  }
}

Value save_module(const torch::nn::Module& module) {
  return Value::List{module_state(module), local_buffers(module)};
}

void restore_module(torch::nn::Module& module, const Value& saved) {
  load_module_state(module, saved.as_list().at(0), {.resizes = true});
  load_local_buffers(module, saved.as_list().at(1));
}

NameSet evaluating_modules(const torch::nn::Module& module) {
  NameSet names;
  for (const auto& part : module.named_modules()) {
    if (!part.value()->is_training()) names.insert(part.key());
  }
  return names;
}

NameSet frozen_parameters(const torch::nn::Module& module) {
  NameSet names;
  for (const auto& parameter : module.named_parameters()) {
    if (!parameter->requires_grad()) names.insert(parameter.key());
  }
  return names;
}

void set_evaluating_modules(torch::nn::Module& module, const NameSet& names) {
  for (const auto& part : module.named_modules()) {  // Parents come first, as each sets its children too.
    if (part.value()->is_training() == names.contains(part.key())) {
      part.value()->train(!names.contains(part.key()));
    }
  }
}

void set_frozen_parameters(torch::nn::Module& module, const NameSet& names) {
  for (const auto& parameter : module.named_parameters()) {
    parameter->set_requires_grad(!names.contains(parameter.key()));
  }
}

StateDict flatten_tensors(const Value& value) {
  StateDict tensors;
  std::string name;
  gather_tensors(value, name, tensors);
  return tensors;
}

LoadReport load_module_state(torch::nn::Module& module, const Value& saved, LoadRules rules) {
  auto* custom = dynamic_cast<CustomStateDict*>(&module);
  return custom != nullptr ? custom->load_state_dict(saved, rules)
                           : load_tensors(module, flatten_tensors(saved), rules);
}

LoadReport load_tensors(torch::nn::Module& module, const StateDict& weights, LoadRules rules) {
  const StateDict own = flatten_tensors(module_state(module));
  Matches found;
  for (const std::vector<std::string>& names : tied_names(own)) match(names, own, weights, rules, found);
  for (const auto& item : weights) {
    if (!own.contains(item.key())) found.report.unexpected.push_back(item.key());
  }
  check_matches(found, rules);
  std::ranges::copy(found.overridden, std::back_inserter(found.report.unexpected));
  const torch::NoGradGuard no_grad;
  if (rules.resizes) take_on_types(found.pairs);
  for (const auto& [tensor, given] : found.pairs) {
    if (rules.resizes && given.sizes() != tensor.sizes()) {
      tensor.mutable_grad().reset();
      tensor.set_data(given.to(tensor.device()));
    } else {
      tensor.copy_(keeping_extremes(given, tensor.scalar_type()));
    }
  }
  return found.report;
}

}  // namespace fulmen::detail
