#include "checkpoint/module_state.h"

#include <torch/utils.h>

#include "core/flatten.h"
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
  for (const auto& [name, leaf] : flatten(value)) {
    if (leaf.is<at::Tensor>() && !tensors.contains(name)) tensors.insert(name, leaf.as_tensor());
  }
  return tensors;
}

LoadReport load_module_state(torch::nn::Module& module, const StateDict& weights, Fit fit) {
  const StateDict own = state_dict(module);
  LoadReport report;
  std::vector<std::string> shapes;
  for (const auto& item : own) {
    const at::Tensor* given = weights.find(item.key());
    if (given == nullptr) {
      report.missing.push_back(item.key());
    } else if (fit != Fit::resizing && given->sizes() != item->sizes()) {
      report.misshapen.push_back(item.key());
      shapes.push_back(concat(item.key(), " (", given->sizes(), " for ", item->sizes(), ")"));
    }
  }
  for (const auto& item : weights) {
    if (!own.contains(item.key())) report.unexpected.push_back(item.key());
  }
  std::string faults;
  if (!report.missing.empty()) faults += "; missing: " + join(report.missing);
  if (!report.unexpected.empty()) faults += "; unexpected: " + join(report.unexpected);
  if (!shapes.empty()) faults += "; misshapen: " + join(shapes);
  if (fit != Fit::loose && !faults.empty()) throw Error("the weights do not fit the model", faults);

  const torch::NoGradGuard no_grad;
  for (const auto& item : own) {
    const at::Tensor* given = weights.find(item.key());
    if (given == nullptr) continue;
    if (fit == Fit::resizing && (given->sizes() != item->sizes() || given->dtype() != item->dtype())) {
      item->mutable_grad().reset();
      item->set_data(given->to(item->device()));
    } else if (given->sizes() == item->sizes()) {
      item->copy_(*given);
    }
  }
  return report;
}

}  // namespace fulmen::detail
