#include "checkpoint/module_state.h"

#include <iomanip>

#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "checkpoint/ties.h"
#include "core/text.h"

namespace fulmen::detail {
namespace {

void gather_state(const torch::nn::Module& module, const std::string& prefix, Value::Dict& state) {
  for (const auto& own : {module.named_parameters(false), module.named_buffers(false)}) {
    for (const auto& item : own) state.emplace_back(prefix + item.key(), item.value());
  }
  for (const auto& child : module.named_children()) {
    gather_state(*child.value(), prefix + child.key() + ".", state);
  }
}

void gather_tensors(const Value& value, std::string& name, StateDict& tensors) {
  const auto enter = [&](const std::string& part, const Value& item) {
    const std::size_t length = name.size();
    gather_tensors(item, name.append(length > 0 ? "." : "").append(part), tensors);
    name.resize(length);
  };
  if (value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) {
      enter(key.is<std::string>() ? key.as_string() : concat(key), item);
    }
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
  const auto packed = [](at::ScalarType type) {
    return c10::isBitsType(type) || type == at::kFloat4_e2m1fn_x2;
  };
  return from == to ||
         (!packed(from) && !packed(to) && (!c10::isComplexType(from) || c10::isComplexType(to)));
}

/// Pairs the module's tensors with those that are given for them.
class WeightMatcher {
 public:
  WeightMatcher(const StateDict& own, const StateDict& weights, Fit fit)
      : own_(own), weights_(weights), fit_(fit) {
    for (const std::vector<std::string>& names : tied_names(own)) match(names);
    for (const auto& item : weights) {
      if (!own.contains(item.key())) report_.unexpected.push_back(item.key());
    }
  }

  /// Each of the module's tensors that has a match, and that match.
  const std::vector<std::pair<at::Tensor, at::Tensor>>& pairs() const { return pairs_; }

  /// Throws if the fit is not good enough.
  LoadReport report() const {
    std::string faults;
    if (!report_.missing.empty()) faults += "; missing: " + join(report_.missing);
    if (!report_.unexpected.empty()) faults += "; unexpected: " + join(report_.unexpected);
    if (!misfits_.empty()) faults += "; misshapen: " + join(misfits_);
    if (!conflicts_.empty()) faults += "; tied in the model, but given different values: " + join(conflicts_);
    if (fit_ != Fit::loose && !faults.empty()) throw Error("the weights do not fit the model", faults);
    if (!conflicts_.empty()) {
      rank_zero_warn(concat("tied weights are given different values, of which the last is loaded: ",
                            join(conflicts_), "; untie them, or pass one over with rename"));
    }
    LoadReport all = report_;
    all.unexpected.insert(all.unexpected.end(), overridden_.begin(), overridden_.end());
    return all;
  }

 private:
  /// Takes all the names of one tensor.
  void match(const std::vector<std::string>& names) {
    std::vector<std::string> usable;
    std::vector<std::string> absent;
    for (const std::string& name : names) {
      if (!weights_.contains(name)) {
        absent.push_back(name);
      } else if (check_fit(name)) {
        usable.push_back(name);
      }
    }
    if (usable.empty()) {
      report_.missing.insert(report_.missing.end(), absent.begin(), absent.end());
      return;
    }
    const at::Tensor& given = weights_[usable.back()];
    for (const std::string& name : usable) {
      if (weights_[name].is_same(given) || Value(weights_[name]) == Value(given)) continue;
      overridden_.push_back(name);
      conflicts_.push_back(concat(name, " and ", usable.back()));
    }
    for (const std::string& name : names) pairs_.emplace_back(own_[name], given);
  }

  bool check_fit(const std::string& name) {
    const at::Tensor& own = own_[name];
    const at::Tensor& given = weights_[name];
    const bool same_shape = given.sizes() == own.sizes();
    if (fit_ == Fit::resizing || (same_shape && converts(given.scalar_type(), own.scalar_type())))
      return true;
    report_.misshapen.push_back(name);
    misfits_.push_back(same_shape ? concat(name, " (", tensor_text(given), " for ", tensor_text(own), ")")
                                  : concat(name, " (", given.sizes(), " for ", own.sizes(), ")"));
    return false;
  }

  const StateDict& own_;
  const StateDict& weights_;
  Fit fit_;
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
  LoadReport report_;
  std::vector<std::string> misfits_;
  std::vector<std::string> conflicts_;
  std::vector<std::string> overridden_;
};

}  // namespace

Value module_state(const torch::nn::Module& module) {
  Value::Dict state;
  gather_state(module, "", state);
  return state;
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

LoadReport load_module_state(torch::nn::Module& module, const StateDict& weights, Fit fit) {
  const StateDict own = state_dict(module);
  const WeightMatcher matcher(own, weights, fit);
  LoadReport report = matcher.report();
  const torch::NoGradGuard no_grad;
  for (const auto& [tensor, given] : matcher.pairs()) {
    if (fit == Fit::resizing && (given.sizes() != tensor.sizes() || given.dtype() != tensor.dtype())) {
      tensor.mutable_grad().reset();
      tensor.set_data(given.to(tensor.device()));
    } else {
      tensor.copy_(given);
    }
  }
  return report;
}

}  // namespace fulmen::detail
