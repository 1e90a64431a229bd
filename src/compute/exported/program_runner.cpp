#include "compute/exported/program_runner.h"

#include <algorithm>
#include <ranges>

#include <ATen/autocast_mode.h>
#include <c10/core/InferenceMode.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "compute/exported/channels_last.h"
#include "compute/exported/interpreter.h"
#include "compute/exported/writes.h"
#include "compute/kernels/kernel_choice.h"

namespace fulmen::detail {
namespace {

using InputKind = ExportedProgram::Input::Kind;

constexpr std::size_t most_variants = 8;

}  // namespace

ProgramRunner::ProgramRunner(ExportedProgram program, std::string file, at::Tensor leader,
                             const FindModule& find_module, Options options)
    : program_(std::move(program)),
      file_(std::move(file)),
      state_names_(program_.state_names()),
      leader_(std::move(leader)),
      recomputed_(std::move(options.recomputed)),
      constants_{at::kCPU, program_.exported.type} {
  if (!program_.description.is_none()) modes_.note_export_of_evaluation();
  for (const std::string& name : survey_modes(program_.graph, state_names_, modes_)) {
    mode_owners_[name] = &find_module(name);
  }
  for (const auto& [output, input] : program_.mutations) {
    const std::string& name = state_names_[input];
    const bool is_norms = name.ends_with("running_mean") || name.ends_with("running_var") ||
                          name.ends_with("num_batches_tracked");
    if (!name.empty() && !is_norms) modes_.note_change(name);
  }
  if (options.counts_losses) terms_ = add_loss_counts(program_);
  variant_for(constants_);  // So a damaged graph shows as the file loads.
  if (const auto& guards = program_.check.unread_guards(); !guards.empty()) {
    rank_zero_warn(concat(file_, " holds only under conditions that Fulmen cannot check: ", join(guards),
                          "; make sure that your inputs meet them"));
  }
}

Target ProgramRunner::exactly(const Target& target) const {
  return target.no_narrower_than(program_.exported);
}

std::vector<at::ScalarType> ProgramRunner::input_types(const Target& target) const {
  std::vector<at::ScalarType> types;
  for (const InputCheck::Input& input : program_.check.inputs()) {
    types.push_back(retargeted(input.type, program_.exported, target));
  }
  return types;
}

std::vector<ExportedModule::Input> ProgramRunner::inputs(bool exact) const {
  const Target target = target_of(leader_, {}, program_.exported);
  const std::vector<at::ScalarType> types = input_types(exact ? exactly(target) : target);
  std::vector<ExportedModule::Input> described;
  described.reserve(types.size());
  for (std::size_t i = 0; i < types.size(); ++i)
    described.push_back({program_.check.inputs()[i].name, types[i]});
  return described;
}

bool ProgramRunner::should_rearrange_images(const Target& target) const {
  if (!chosen_kernels.tuned_kernels || !target.device.is_cpu() || at::autocast::is_autocast_enabled(at::kCPU))
    return false;
  const auto filters = std::ranges::find_if(program_.inputs, [](const ExportedProgram::Input& input) {
    return input.kind == InputKind::parameter && input.tensor.dim() == 4;
  });
  return filters != program_.inputs.end() && filters->tensor.scalar_type() == at::kFloat &&
         filters->tensor.suggest_memory_format() == at::MemoryFormat::Contiguous;
}

std::shared_ptr<const ProgramRunner::Variant> ProgramRunner::variant_for(const Target& target) {
  const bool rearranges = should_rearrange_images(target);
  std::vector<bool> training;
  training.reserve(mode_owners_.size());
  for (const auto& [name, module] : mode_owners_) training.push_back(module->is_training());
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find_if(variants_, [&](const auto& variant) {
    return variant->target == target && variant->training == training &&
           variant->rearranges_images == rearranges;
  });
  if (known != variants_.end() && constants_ == exactly(target)) return *known;

  const c10::InferenceMode lasting_tensors(false);
  for (const ExportedProgram::Input& input : program_.inputs) {
    if (input.is_unsaved())
      input.tensor.set_data(retargeted(input.tensor.detach(), constants_, exactly(target)));
  }
  constants_ = exactly(target);
  if (known != variants_.end()) return *known;
  Graph graph = program_.graph;
  switch_to_evaluation(graph, state_names_, [&](const std::string& name) {
    const auto owner = mode_owners_.find(name);
    return owner != mode_owners_.end() && !owner->second->is_training();
  });
  retarget(graph, program_.exported, target);
  std::vector<bool> is_state = program_.inputs_of(InputKind::user);
  is_state.flip();
  pin_layouts(graph, is_state);
  if (rearranges) convolve_with_channels_last(graph);
  const bool is_pure = program_.mutations.empty() && changed_inputs(graph).empty() && is_repeatable(graph);
  if (!recomputed_.empty()) recompute_modules(graph, recomputed_);
  prepare(graph);
  if (variants_.size() == most_variants) variants_.erase(variants_.begin());
  return variants_.emplace_back(
      std::make_shared<Variant>(Variant{target, training, rearranges, std::move(graph), is_pure}));
}

std::shared_ptr<const ProgramRunner::Variant> ProgramRunner::variant_for(
    const std::vector<at::Tensor>& inputs) {
  const Target target = target_of(leader_, inputs, program_.exported);
  std::vector<at::ScalarType> types = input_types(target);
  const std::vector<at::ScalarType> exact_types = input_types(exactly(target));
  for (std::size_t i = 0; i < std::min(types.size(), inputs.size()); ++i) {
    if (inputs[i].defined() && inputs[i].scalar_type() == exact_types[i]) types[i] = exact_types[i];
  }
  try {
    program_.check.check(inputs, types);
  } catch (const Error& error) {
    throw Error(file_, ": ", error.what());
  }
  return variant_for(target);
}

ProgramRunner::Inference ProgramRunner::inference_for(const std::vector<at::Tensor>& inputs) {
  const std::shared_ptr<const Variant> variant = variant_for(inputs);
  if (!variant->is_pure || std::ranges::any_of(program_.check.inputs(), &InputCheck::Input::is_number))
    return {};
  std::vector<c10::IValue> given;
  std::vector<std::size_t> places;
  for (const ExportedProgram::Input& input : program_.inputs) {
    if (input.kind == InputKind::user) places.push_back(given.size());
    given.emplace_back(input.tensor.defined() ? input.tensor.variable_data() : input.tensor);
  }
  return [this, variant, given, places](const std::vector<at::Tensor>& tensors) mutable {
    for (std::size_t i = 0; i < places.size(); ++i) given[places[i]] = tensors[i];
    const std::vector<c10::IValue> results = interpret(variant->graph, given);
    std::vector<at::Tensor> outputs(results.size() - terms_.size());
    for (std::size_t i = 0; i < outputs.size(); ++i) outputs[i] = output_tensor(results[i]);
    return Results{.outputs = std::move(outputs), .keys = program_.output_keys};
  };
}

std::vector<bool> ProgramRunner::of_own_outputs(const std::vector<bool>& flags) const {
  std::vector<bool> own;
  for (std::size_t i = 0; i + terms_.size() < flags.size(); ++i) {
    if (!program_.mutations.contains(i)) own.push_back(flags[i]);
  }
  return own;
}

std::vector<bool> ProgramRunner::outputs_needing_more_than(std::size_t count) const {
  std::vector<bool> sources = program_.inputs_of(InputKind::user);
  for (std::size_t i = 0, seen = 0; i < sources.size(); ++i) sources[i] = sources[i] && seen++ >= count;
  return of_own_outputs(dependent_outputs(program_.graph, sources));
}

std::vector<bool> ProgramRunner::scalar_outputs() const {
  std::vector<bool> has_dimensions(program_.graph.slots);
  const auto note = [&](const Operand& value) {
    if (!value.dim_order.empty()) has_dimensions[value.slot] = true;
  };
  for_each_leaf(program_.graph.inputs, note);
  for (const Node& node : program_.graph.nodes) for_each_leaf(node.outputs, note);
  std::vector<bool> scalars;
  scalars.reserve(program_.graph.outputs.size());
  for (const Operand& output : program_.graph.outputs)
    scalars.push_back(!output.is_computed() || !has_dimensions[output.slot]);
  return of_own_outputs(scalars);
}

ProgramRunner::Results ProgramRunner::run(const std::vector<at::Tensor>& inputs) {
  const std::shared_ptr<const Variant> variant = variant_for(inputs);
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
  std::vector<LossTerm> terms = terms_;
  for (LossTerm& term : terms | std::views::reverse) {
    term.count = outputs.back().detach();
    outputs.pop_back();
  }
  return {.outputs = std::move(outputs), .keys = program_.output_keys, .terms = std::move(terms)};
}

}  // namespace fulmen::detail
