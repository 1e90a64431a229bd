#include "compute/capture/graph_writer.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include "base/core/text.h"
#include "compute/capture/free_batch.h"
#include "compute/capture/program_json.h"
#include "compute/exported/schema_version.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::json;
using InputKind = ExportedProgram::Input::Kind;

Json json_of(const Extent& extent) {
  if (extent.formula.empty()) return {{"as_int", extent.example}};
  return {{"as_expr", {{"expr_str", extent.formula}, {"hint", {{"as_int", extent.example}}}}}};
}

Extent product(const Extent& a, const Extent& b) {
  const std::int64_t example = a.example * b.example;
  if (a.formula.empty() && b.formula.empty()) return {.example = example};
  const auto text = [](const Extent& one) {
    return one.formula.empty() ? concat("Integer(", one.example, ")") : one.formula;
  };
  return {.example = example, .formula = concat("Mul(", text(a), ", ", text(b), ")")};
}

Json real_of(double number) {
  if (std::isfinite(number)) return number;
  return std::isnan(number) ? "NaN" : (number > 0 ? "Infinity" : "-Infinity");
}

const c10::Type* without_optional(const c10::Type* type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType().get() : type;
}

class NodeWriter {
 public:
  explicit NodeWriter(const std::vector<std::string>& names) : names_(names) {}

  Json node(const Node& node) const {
    Json written = {{"inputs", Json::array()}, {"outputs", Json::array()}, {"metadata", Json::object()}};
    try {
      node.op ? write_call(node, written) : write_arithmetic(node, written);
    } catch (const Error& error) {
      throw Error("the function gives ", node.name, ' ', error.what());
    }
    return written;
  }

 private:
  void write_arithmetic(const Node& node, Json& written) const {
    const c10::Type& number = *c10::IntType::get();
    written["target"] = "_operator." + node.name;
    written["inputs"] = {{{"name", "a"}, {"arg", argument(node.inputs[0], number)}, {"kind", 1}},
                         {{"name", "b"}, {"arg", argument(node.inputs[1], number)}, {"kind", 1}}};
    written["outputs"].push_back(argument(node.outputs[0], number));
  }

  void write_call(const Node& node, Json& written) const {
    const c10::FunctionSchema& schema = node.op->schema();
    std::string name = schema.name();
    written["target"] = concat("torch.ops.", name.replace(name.find("::"), 2, "."), '.',
                               schema.overload_name().empty() ? "default" : schema.overload_name());
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const c10::Argument& wanted = schema.arguments()[i];
      Operand given = node.inputs[i];
      // C++ leaves one size for all dimensions as it is. Python repeats it, and its converters expect that.
      if (given.items.size() == 1 && wanted.N() > 1 && wanted.name() != "dim")
        given.items.resize(static_cast<std::size_t>(wanted.N().value_or(1)), Operand(given.items.front()));
      written["inputs"].push_back({{"name", wanted.name()},
                                   {"arg", argument(given, *wanted.real_type())},
                                   {"kind", wanted.kwarg_only() ? 2 : 1}});
    }
    for (std::size_t i = 0; i < node.outputs.size(); ++i)
      written["outputs"].push_back(argument(node.outputs[i], *schema.returns()[i].real_type()));
  }

  Json argument(const Operand& operand, const c10::Type& type) const {
    if (operand.kind == Operand::Kind::tensor) return tensor_argument(names_[operand.slot]);
    if (operand.kind == Operand::Kind::number) return {{"as_sym_int", {{"as_name", names_[operand.slot]}}}};
    if (operand.kind != Operand::Kind::list) return constant_argument(operand.constant, type);
    return list(operand.items, *without_optional(&type)->containedType(0));
  }

  /// Each item is a union, unless all are of one kind.
  Json list(const std::vector<Operand>& items, const c10::Type& type) const {
    const bool has_gaps = type.kind() == c10::TypeKind::OptionalType;
    const bool has_numbers = std::ranges::count(items, Operand::Kind::number, &Operand::kind) > 0;
    std::string kind = has_gaps ? "as_optional_tensor" : (has_numbers ? "as_sym_int" : "as_int");
    Json written = Json::array();
    for (const Operand& item : items) {
      const Json one = argument(item, type);
      const bool is_union = has_gaps || (has_numbers && item.kind != Operand::Kind::number);
      written.push_back(is_union ? one : one.front());
      if (!is_union) kind = one.begin().key();
    }
    return {{kind + 's', written}};
  }

  const std::vector<std::string>& names_;
};

Json input_spec(const ExportedProgram::Input& input, const std::string& name) {
  const Json argument = {{"name", name}};
  switch (input.kind) {
    case InputKind::parameter: return {{"parameter", {{"arg", argument}, {"parameter_name", input.name}}}};
    case InputKind::buffer:
      return {{"buffer", {{"arg", argument}, {"buffer_name", input.name}, {"persistent", true}}}};
    case InputKind::user: return {{"user_input", {{"arg", tensor_argument(name)}}}};
    default: return {{"tensor_constant", {{"arg", argument}, {"tensor_constant_name", "lifted_" + name}}}};
  }
}

Json empty_program() {
  Json program = Json::parse(R"({
    "graph_module": {
      "graph": {"inputs": [], "outputs": [], "nodes": [], "tensor_values": {}, "sym_int_values": {},
                "sym_bool_values": {}},
      "signature": {"input_specs": [], "output_specs": []},
      "module_call_graph": [{"fqn": "", "signature": {"inputs": [], "outputs": []}}]},
    "opset_version": {"aten": 10},
    "range_constraints": {},
    "verifiers": ["TRAINING"]})");
  program["schema_version"] = {{"major", known_major}, {"minor", known_minor}};
  program["torch_version"] = TORCH_VERSION;
  return program;
}

}  // namespace

Json meta_of(const Form& form) {
  Json sizes = Json::array();
  std::ranges::transform(form.extents, std::back_inserter(sizes), json_of);
  Json strides = sizes;
  for (Extent stride{.example = 1}; const std::int64_t dimension : form.dim_order | std::views::reverse) {
    strides[static_cast<std::size_t>(dimension)] = json_of(stride);
    stride = product(stride, form.extents[static_cast<std::size_t>(dimension)]);
  }
  return tensor_meta(form.type, sizes, strides);
}

Form form_in(const Json& meta) {
  Form form{.type = element_type_of(meta.at("dtype"))};
  for (const Json& size : meta.at("sizes")) {
    form.dim_order.push_back(std::ssize(form.extents));
    if (size.contains("as_int")) {
      form.extents.push_back({.example = size.at("as_int")});
    } else {  // One that depends on values has no example.
      const Json& hint = size.at("as_expr").at("hint");
      form.extents.push_back({.example = hint.is_null() ? 2 : hint.at("as_int").get<std::int64_t>(),
                              .formula = size.at("as_expr").at("expr_str")});
    }
  }
  return form;
}

at::Tensor zeros_of(const Form& form) {
  std::vector<std::int64_t> sizes;
  std::ranges::transform(form.extents, std::back_inserter(sizes), &Extent::example);
  return at::zeros(sizes, form.type);
}

Json tensor_argument(const std::string& name) {
  return {{"as_tensor", {{"name", name}}}};
}

Json constant_argument(const c10::IValue& constant, const c10::Type& type) {
  if (constant.isNone()) return {{"as_none", true}};
  switch (without_optional(&type)->kind()) {
    case c10::TypeKind::ScalarTypeType: return {{"as_scalar_type", number_of(constant.toScalarType())}};
    case c10::TypeKind::LayoutType: return {{"as_layout", number_of(constant.toLayout())}};
    case c10::TypeKind::MemoryFormatType: return {{"as_memory_format", number_of(constant.toMemoryFormat())}};
    default: break;
  }
  if (constant.isBool()) return {{"as_bool", constant.toBool()}};
  if (constant.isInt()) return {{"as_int", constant.toInt()}};
  if (constant.isDouble()) return {{"as_float", real_of(constant.toDouble())}};
  if (constant.isString()) return {{"as_string", constant.toStringRef()}};
  if (constant.isDevice()) return {{"as_device", cpu_device()}};
  if (constant.isComplexDouble()) {
    const c10::complex<double> number = constant.toComplexDouble();
    return {{"as_complex", {{"real", real_of(number.real())}, {"imag", real_of(number.imag())}}}};
  }
  throw Error("a ", constant.tagKind(), ", which a .pt2 file cannot hold; call it without one");
}

void insert_recording(const Recording& recording, ArchivedGraph& into, std::size_t place) {
  const std::vector<std::string>& names = recording.graph.names;
  Json& graph = into.program["graph_module"]["graph"];
  const auto describe = [&](const Operand& value) {
    if (value.kind == Operand::Kind::tensor)
      graph["tensor_values"][names[value.slot]] = meta_of(recording.forms[value.slot]);
    if (value.kind == Operand::Kind::number)
      graph["sym_int_values"][names[value.slot]] = json_of(recording.forms[value.slot].extents.front());
  };
  Json nodes = Json::array();
  for (const Node& node : recording.graph.nodes) {
    nodes.push_back(NodeWriter(names).node(node));
    for_each_leaf(node.outputs, describe);
  }
  graph["nodes"].insert(graph["nodes"].begin() + static_cast<std::ptrdiff_t>(place), nodes.begin(),
                        nodes.end());

  Json& specs = into.program["graph_module"]["signature"]["input_specs"];
  for (std::size_t i = 0; i < recording.inputs.size(); ++i) {
    const ExportedProgram::Input& input = recording.inputs[i];
    const std::string& name = names[recording.graph.inputs[i].slot];
    if (input.kind == InputKind::user) continue;
    describe(recording.graph.inputs[i]);
    if (input.is_unsaved()) into.constants["lifted_" + name] = input.tensor;
    const auto before = std::ranges::count_if(specs, std::not_fn(is_argument));
    specs.insert(specs.begin() + before, input_spec(input, name));
    graph["inputs"].insert(graph["inputs"].begin() + before, tensor_argument(name));
  }
}

Json tree_of(std::optional<std::size_t> tuple_size) {
  if (!tuple_size) return {{"type", nullptr}, {"context", nullptr}, {"children_spec", Json::array()}};
  return {{"type", "builtins.tuple"},
          {"context", "null"},
          {"children_spec", Json(*tuple_size, tree_of(std::nullopt))}};
}

Archive archive_of(Recording recording, bool gives_tuple) {
  Archive archive{
      .main = {.program = empty_program(), .constants = {}}, .weights = {}, .description = Value::Dict()};
  std::vector<std::string>& names = recording.graph.names;
  for (Slot slot = 0; slot < recording.graph.slots; ++slot) names.push_back(concat("value_", slot));
  std::vector<Slot> users;
  for (std::size_t i = 0; i < recording.inputs.size(); ++i) {
    const ExportedProgram::Input& input = recording.inputs[i];
    if (input.kind == InputKind::user) users.push_back(recording.graph.inputs[i].slot);
    if (!input.name.empty()) archive.weights[input.name] = input.tensor;
  }
  for (std::size_t i = 0; i < users.size(); ++i) names[users[i]] = users.size() == 1 ? "x" : concat('x', i);
  insert_recording(recording, archive.main, 0);

  Json& module = archive.main.program["graph_module"];
  Json& call = module["module_call_graph"][0]["signature"];
  for (const Slot slot : users) {
    module["graph"]["inputs"].push_back(tensor_argument(names[slot]));
    module["graph"]["tensor_values"][names[slot]] = meta_of(recording.forms[slot]);
    module["signature"]["input_specs"].push_back(input_spec({.kind = InputKind::user}, names[slot]));
    call["forward_arg_names"].push_back(names[slot]);
  }
  for (const Operand& output : recording.graph.outputs) {
    module["graph"]["outputs"].push_back(tensor_argument(names[output.slot]));
    module["signature"]["output_specs"].push_back(
        {{"user_output", {{"arg", tensor_argument(names[output.slot])}}}});
  }
  Json arguments = tree_of(2);
  arguments["children_spec"] = {
      tree_of(users.size()),
      {{"type", "builtins.dict"}, {"context", "[]"}, {"children_spec", Json::array()}}};
  call["in_spec"] = Json::array({1, arguments}).dump();
  call["out_spec"] =
      Json::array({1, tree_of(gives_tuple ? std::optional(recording.graph.outputs.size()) : std::nullopt)})
          .dump();
  // An export says 2 where it means any size.
  if (!module["graph"]["sym_int_values"].empty())
    archive.main.program["range_constraints"][batch_symbol] = {{"min_val", 2}, {"max_val", nullptr}};
  return archive;
}

}  // namespace fulmen::detail
