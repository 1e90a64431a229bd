#include "compute/capture/stages.h"

#include <torch/utils.h>

#include "base/core/text.h"
#include "compute/capture/graph_writer.h"
#include "compute/capture/program_json.h"
#include "compute/capture/recorder.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;

std::vector<std::size_t> user_outputs(const Json& module) {
  std::vector<std::size_t> places;
  for (std::size_t i = 0; const Json& spec : module.at("signature").at("output_specs")) {
    if (spec.contains("user_output")) places.push_back(i);
    ++i;
  }
  return places;
}

std::vector<std::optional<Form>> forms_at(const Json& graph, const char* list,
                                          const std::vector<std::size_t>& places) {
  std::vector<std::optional<Form>> forms;
  for (const std::size_t place : places) {
    const Json* meta = meta_for(graph.at(list).at(place), graph);
    forms.push_back(meta != nullptr ? std::optional(form_in(*meta)) : std::nullopt);
  }
  return forms;
}

/// Records the stage on a value of the graph, which has that `name` and `form`.
Recording record_stage(const TensorStage& stage, const std::string& name, const Form& form,
                       const Json& graph) {
  const torch::NoGradGuard no_grad;
  Recording recording = record_function(
      exported_function([&](const std::vector<at::Tensor>& inputs) { return stage(inputs.front()); }),
      {zeros_of(form)}, {});
  std::vector<bool> is_input(recording.inputs.size());
  is_input.back() = true;
  const std::vector<bool> dependent = dependent_slots(recording.graph, is_input);
  for (Slot slot = 0; slot < recording.graph.slots; ++slot) {
    recording.graph.names.push_back(concat("stage_", graph.at("tensor_values").size(), '_', slot));
    std::vector<Extent>& extents = recording.forms[slot].extents;
    for (std::size_t d = 0; dependent[slot] && d < std::min(extents.size(), form.extents.size()); ++d)
      extents[d].formula = form.extents[d].formula;
  }
  recording.graph.names[recording.graph.inputs.back().slot] = name;
  return recording;
}

const std::string& result_of(const Recording& recording) {
  return recording.graph.names[recording.graph.outputs.front().slot];
}

}  // namespace

std::vector<std::optional<Form>> input_forms(const ArchivedGraph& archived) {
  const Json& module = archived.program.at("graph_module");
  return forms_at(module.at("graph"), "inputs", user_inputs(module));
}

std::vector<std::optional<Form>> output_forms(const ArchivedGraph& archived) {
  const Json& module = archived.program.at("graph_module");
  return forms_at(module.at("graph"), "outputs", user_outputs(module));
}

void add_stage_before(ArchivedGraph& archived, std::size_t input, const Form& raw, const TensorStage& stage) {
  Json& module = archived.program["graph_module"];
  Json& graph = module["graph"];
  const std::string name = graph["inputs"][user_inputs(module).at(input)].front().at("name");
  const Recording recording = record_stage(stage, name, raw, graph);
  const auto rename = [&](Json& used) {
    if (used == name) used = result_of(recording);
  };
  for (Json& node : graph["nodes"]) for_each_name(node["inputs"], rename);
  for_each_name(graph["outputs"], rename);
  for_each_name(module["signature"]["output_specs"], rename);
  insert_recording(recording, archived, 0);
  graph["tensor_values"][name] = meta_of(raw);
}

void add_stage_after(ArchivedGraph& archived, std::size_t output, const TensorStage& stage) {
  Json& module = archived.program["graph_module"];
  Json& graph = module["graph"];
  const std::size_t place = user_outputs(module).at(output);
  const Json given = graph["outputs"][place];
  const Recording recording =
      record_stage(stage, given.front().at("name"), form_in(*meta_for(given, graph)), graph);
  insert_recording(recording, archived, graph["nodes"].size());
  graph["outputs"][place] = module["signature"]["output_specs"][place]["user_output"]["arg"] =
      tensor_argument(result_of(recording));
}

}  // namespace fulmen::detail
