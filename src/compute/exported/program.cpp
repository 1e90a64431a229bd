#include "compute/exported/program.h"

#include <algorithm>
#include <iomanip>

#include "base/core/conversion.h"
#include "base/core/text.h"
#include "base/formats/json.h"
#include "compute/exported/schema_version.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;
using Tensors = std::map<std::string, at::Tensor>;

const at::Tensor& stored_tensor(const Tensors& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw Error("it is damaged: it lacks ", std::quoted(printable(name)));
  return found->second;
}

[[noreturn]] void refuse_kind(std::string_view what, const Json& spec) {
  throw Error("it has ", what, " of the kind ",
              std::quoted(printable(spec.empty() ? "" : spec.begin().key())),
              ", which this Fulmen cannot read", schema_remedy);
}

ExportedProgram::Input read_input(const Json& spec, const Tensors& weights, const Tensors& constants) {
  using enum ExportedProgram::Input::Kind;
  const auto stored = [](ExportedProgram::Input::Kind kind, const std::string& name, const auto& tensors) {
    return ExportedProgram::Input{.kind = kind, .name = name, .tensor = stored_tensor(tensors, name)};
  };
  if (spec.contains("parameter")) {
    return stored(parameter, spec.at("parameter").at("parameter_name"), weights);
  }
  if (spec.contains("buffer")) {
    const Json& entry = spec.at("buffer");
    return entry.at("persistent").get<bool>() ? stored(buffer, entry.at("buffer_name"), weights)
                                              : stored(local_buffer, entry.at("buffer_name"), constants);
  }
  if (spec.contains("tensor_constant")) {
    return stored(constant, spec.at("tensor_constant").at("tensor_constant_name"), constants);
  }
  if (spec.contains("user_input")) {
    const Json& argument = spec.at("user_input").at("arg");
    return {.kind = argument.contains("as_tensor") || is_free_number(argument) ? user : fixed};
  }
  if (spec.contains("constant_input") || spec.contains("token")) return {.kind = fixed};
  if (!spec.contains("custom_obj")) refuse_kind("an input", spec);
  throw Error("it holds a custom Python or TorchScript object; export the model without it");
}

/// The input that an output is the new value of, if it is one.
std::optional<std::size_t> mutated_input(const Json& spec, const Json& input_specs,
                                         const ExportedProgram& program) {
  for (const std::string kind : {"buffer", "parameter", "user_input"}) {
    if (!spec.contains(kind + "_mutation")) continue;
    const std::string name = spec.at(kind + "_mutation").at(kind + "_name");
    for (std::size_t i = 0; i < program.inputs.size(); ++i) {
      const Json::json_pointer place("/user_input/arg/as_tensor/name");
      if ((kind == "user_input" ? input_specs.at(i).value(place, "") : program.inputs[i].name) != name)
        continue;
      if (!name.empty()) return i;
    }
    throw Error("it is damaged: it changes the unknown ", std::quoted(printable(name)));
  }
  if (spec.contains("user_output") || spec.contains("token")) return std::nullopt;
  if (!spec.contains("loss_output") && !spec.contains("gradient_to_parameter") &&
      !spec.contains("gradient_to_user_input"))
    refuse_kind("an output", spec);
  throw Error("it has a backward graph; export only the forward pass, with torch.export.export");
}

void add_output_keys(const Json& spec, const std::string& key, std::vector<std::string>& keys) {
  if (spec.at("type").is_null()) keys.push_back(key);
  const Json names = child_keys(spec);
  for (std::size_t i = 0; const Json& child : spec.at("children_spec")) {
    add_output_keys(child, i < names.size() && names[i].is_string() ? names[i].get<std::string>() : "", keys);
    ++i;
  }
}

/// That of the first floating-point or complex tensor among the graph's inputs, where parameters come first.
Target exported_target(const Json& graph) {
  std::optional<Target> target;
  for (const Json& input : graph.at("inputs")) {
    if (!input.contains("as_tensor")) continue;
    const Json& meta = graph.at("tensor_values").at(input.at("as_tensor").at("name").get<std::string>());
    const at::Device device(meta.at("device").at("type").get<std::string>());
    const at::ScalarType type = c10::toRealValueType(element_type_of(meta.at("dtype")));
    if (is_computable_float(type)) return {device, type};
    if (!target) target = {.device = device};
  }
  return target.value_or(Target());
}

ExportedProgram program_in(const ArchivedGraph& archive, const Tensors& weights,
                           const std::vector<std::string>& namespaces) {
  const Json& module = archive.program.at("graph_module");
  const Json& input_specs = module.at("signature").at("input_specs");
  const Json& output_specs = module.at("signature").at("output_specs");
  ExportedProgram program;
  program.graph = read_graph(module.at("graph"), namespaces, program.notes);
  if (input_specs.size() != program.graph.inputs.size() ||
      output_specs.size() != program.graph.outputs.size()) {
    throw Error("it is damaged: its signature does not fit its graph");
  }
  for (const Json& spec : input_specs) program.inputs.push_back(read_input(spec, weights, archive.constants));
  for (std::size_t i = 0; i < output_specs.size(); ++i) {
    if (const auto input = mutated_input(output_specs.at(i), input_specs, program))
      program.mutations[i] = *input;
  }
  for (const Json& entry : module.at("module_call_graph")) program.modules.push_back(entry.at("fqn"));
  const std::string outputs = module.at("module_call_graph").at(0).at("signature").at("out_spec");
  add_output_keys(parse_json(outputs).at(1), "", program.output_keys);
  program.output_keys.resize(program.graph.outputs.size() - program.mutations.size());
  program.check = InputCheck(archive.program);
  program.exported = exported_target(module.at("graph"));
  return program;
}

}  // namespace

std::vector<bool> ExportedProgram::inputs_of(Input::Kind kind) const {
  std::vector<bool> are;
  are.reserve(inputs.size());
  for (const Input& input : inputs) are.push_back(input.kind == kind);
  return are;
}

std::vector<std::string> ExportedProgram::state_names() const {
  std::vector<std::string> names;
  names.reserve(inputs.size());
  for (const Input& input : inputs) names.push_back(input.kind == Input::Kind::constant ? "" : input.name);
  return names;
}

ExportedProgram program_of(const Archive& archive, const std::vector<std::string>& namespaces) {
  ExportedProgram program = program_in(archive.main, archive.weights, namespaces);
  program.description = archive.description;
  return program;
}

ExportedProgram read_program(const std::filesystem::path& path, const std::vector<std::string>& namespaces) {
  try {
    const Archive archive = read_archive(path);
    ExportedProgram program = program_of(archive, namespaces);
    if (!archive.evaluation) return program;
    program.evaluation =
        std::make_shared<ExportedProgram>(program_in(*archive.evaluation, archive.weights, namespaces));
    program.notes.missing.merge(program.evaluation->notes.missing);
    program.notes.refused.merge(program.evaluation->notes.refused);
    for (const std::string& name : archive.always_evaluating) program.notes.foreign_modules.erase(name);
    return program;
  } catch (const Json::exception& error) {
    const std::string_view fault = error.what();
    throw Error("it is damaged:", printable(fault.substr(fault.find(']') + 1, 160)));
  } catch (const c10::Error& error) {
    throw Error("it is damaged: ", printable(error.msg().substr(0, 160)));
  }
}

void expect_usable(const ExportedProgram& program) {
  const auto& [missing, refused, foreign_modules] = program.notes;
  std::vector<std::string> faults;
  if (!missing.empty()) {
    faults.push_back(concat("it needs operators that are missing here: ", join(missing, missing.size()),
                            "; replace them in the model, or link their library and name it in "
                            "operator_namespaces"));
  }
  if (!refused.empty()) {
    faults.push_back(
        concat("it calls operators that are refused, as they could reach beyond their tensors: ",
               join(refused, refused.size()),
               "; replace them in the model, or name a library that you trust in operator_namespaces"));
  }
  if (!faults.empty()) throw Error(faults.front(), faults.size() > 1 ? ". Also, " + faults.back() : "");
}

Value describe_program(const ExportedProgram& program) {
  using enum ExportedProgram::Input::Kind;
  Value::Dict inputs;
  for (const InputCheck::Input& input : program.check.inputs()) {
    inputs.emplace_back(input.name, concat(c10::getDtypeNames(input.type).first, input.shape));
  }
  const auto tensors = [&](ExportedProgram::Input::Kind kind) {
    Value::Dict named;
    for (const ExportedProgram::Input& input : program.inputs) {
      if (input.kind == kind) named.emplace_back(input.name, input.tensor);
    }
    return named;
  };
  const auto listed = [](const std::set<std::string>& names) {
    return Value::List(names.begin(), names.end());
  };
  Value shown = Value::Dict{{"inputs", inputs},
                            {"outputs", std::ssize(program.graph.outputs) - std::ssize(program.mutations)},
                            {"checked in both modes", program.evaluation != nullptr},
                            {"parameters", tensors(parameter)},
                            {"buffers", tensors(buffer)},
                            {"missing operators", listed(program.notes.missing)},
                            {"refused operators", listed(program.notes.refused)}};
  if (!program.description.is_none()) shown["description"] = program.description;
  return shown;
}

}  // namespace fulmen::detail
