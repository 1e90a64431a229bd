#include "compute/exported/program_runner.h"

#include <algorithm>

#include <c10/core/InferenceMode.h>
#include <torch/types.h>
#include <torch/utils.h>

#include "base/core/text.h"
#include "compute/exported/interpreter.h"
#include "compute/exported/pitfalls.h"

namespace fulmen::detail {
namespace {

using InputKind = ExportedProgram::Input::Kind;

constexpr std::size_t most_variants = 8;

}  // namespace

ProgramRunner::ProgramRunner(ExportedProgram program, std::string file, at::Tensor leader,
                             const FindModule& find_module, std::set<std::string> recomputed)
    : program_(std::move(program)),
      file_(std::move(file)),
      leader_(std::move(leader)),
      recomputed_(std::move(recomputed)),
      constants_{at::kCPU, program_.exported.type} {
  for (const ExportedProgram::Input& input : program_.inputs) {
    state_names_.push_back(input.kind == InputKind::constant ? "" : input.name);
  }
  for (const std::string& name : survey_modes(program_.graph, state_names_, modes_)) {
    mode_owners_[name] = &find_module(name);
  }
  for (const auto& [output, input] : program_.mutations) {
    const std::string& name = state_names_[input];
    const bool is_norms = name.ends_with("running_mean") || name.ends_with("running_var") ||
                          name.ends_with("num_batches_tracked");
    if (!name.empty() && !is_norms) modes_.note_doubt("a change of " + name);
  }
  variant_for(constants_);  // So a damaged graph shows as the file loads.
  warn_of_pitfalls(program_, file_);
}

std::vector<at::ScalarType> ProgramRunner::input_types(const Target& target) const {
  std::vector<at::ScalarType> types;
  for (const InputCheck::Input& input : program_.check.inputs()) {
    types.push_back(input.type == program_.exported.type ? target.type : input.type);
  }
  return types;
}

std::vector<ExportedModule::Input> ProgramRunner::inputs() const {
  const std::vector<at::ScalarType> types = input_types(target_of(leader_, {}, program_.exported));
  std::vector<ExportedModule::Input> described;
  described.reserve(types.size());
  for (std::size_t i = 0; i < types.size(); ++i)
    described.push_back({program_.check.inputs()[i].name, types[i]});
  return described;
}

std::shared_ptr<const ProgramRunner::Variant> ProgramRunner::variant_for(const Target& target) {
  std::vector<bool> training;
  training.reserve(mode_owners_.size());
  for (const auto& [name, module] : mode_owners_) training.push_back(module->is_training());
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find_if(variants_, [&](const auto& variant) {
    return variant->target == target && variant->training == training;
  });
  if (known != variants_.end() && constants_ == target) return *known;

  const c10::InferenceMode lasting_tensors(false);
  for (const ExportedProgram::Input& input : program_.inputs) {
    if (input.is_unsaved()) input.tensor.set_data(retargeted(input.tensor.detach(), constants_, target));
  }
  constants_ = target;
  if (known != variants_.end()) return *known;
  Graph graph = program_.graph;
  switch_to_evaluation(graph, state_names_, [&](const std::string& name) {
    const auto owner = mode_owners_.find(name);
    return owner != mode_owners_.end() && !owner->second->is_training();
  });
  retarget(graph, program_.exported, target);
  if (!recomputed_.empty()) recompute_modules(graph, recomputed_);
  prepare(graph);
  if (variants_.size() == most_variants) variants_.erase(variants_.begin());
  return variants_.emplace_back(std::make_shared<Variant>(Variant{target, training, std::move(graph)}));
}

std::vector<at::Tensor> ProgramRunner::run(const std::vector<at::Tensor>& inputs) {
  const Target target = target_of(leader_, inputs, program_.exported);
  try {
    program_.check.check(inputs, input_types(target));
  } catch (const Error& error) {
    throw Error(file_, ": ", error.what());
  }
  const std::shared_ptr<const Variant> variant = variant_for(target);

  std::vector<c10::IValue> given;
  given.reserve(program_.inputs.size());
  for (std::size_t next = 0; const ExportedProgram::Input& input : program_.inputs) {
    if (input.kind != InputKind::user) {
      given.emplace_back(input.tensor);
    } else {
      const bool is_number = program_.check.inputs()[next].is_number;
      given.push_back(is_number ? c10::IValue(inputs[next].item<std::int64_t>()) : inputs[next]);
      ++next;
    }
  }
  // The graph gets a copy of what it is to replace, as the backward pass may need the old values.
  std::map<std::size_t, at::Tensor> replaced;
  for (const auto& [output, input] : program_.mutations) {
    replaced[output] = given[input].toTensor();
    given[input] = replaced[output].clone();
  }
  const std::vector<c10::IValue> results = interpret(variant->graph, given);

  std::vector<at::Tensor> outputs;
  for (std::size_t i = 0; const c10::IValue& result : results) {
    if (const auto tensor = replaced.find(i++); tensor != replaced.end()) {
      const torch::NoGradGuard no_grad;
      tensor->second.copy_(result.toTensor());
    } else {
      outputs.push_back(output_tensor(result));
    }
  }
  return outputs;
}

}  // namespace fulmen::detail
