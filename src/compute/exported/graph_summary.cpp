#include "compute/exported/graph_summary.h"

#include <set>
#include <span>

#include "base/core/dispatch.h"
#include "base/core/random.h"
#include "base/core/text.h"

namespace fulmen::detail {
namespace {

/// Without its namespace, its overload and the mark of working in place. Empty if it computes no new values.
std::string computing_name(const Node& node) {
  if (!node.op) return {};
  const c10::FunctionSchema& schema = node.op->schema();
  if (schema.returns().empty()) return {};
  const c10::Argument& result = schema.returns().front();
  const bool is_view = result.alias_info() != nullptr && !result.alias_info()->isWrite();
  std::string name = bare_name(schema.name());
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  const bool only_copies =
      name == "clone" || name == "_to_copy" || name == "_unsafe_view" || name == "type_as" || name == "copy";
  return is_view || only_copies || result.type()->kind() != c10::TypeKind::TensorType ||
                 name.find("dropout") != std::string::npos
             ? ""
             : name;
}

/// Whether the argument follows from the mode or from the example, and so is no part of the model.
bool varies_by_export(const std::string& argument) {
  static const std::set<std::string> names = {
      "cudnn_enable", "cudnn_enabled", "device", "dropout", "dropout_p", "layout",   "momentum",
      "pin_memory",   "repeats",       "shape",  "size",    "train",     "training", "use_input_stats"};
  return names.contains(argument);
}

/// Whether it is a view whose arguments say which values go where.
bool selects(const Node& node) {
  static const std::set<std::string> names = {"aten::narrow", "aten::permute", "aten::select", "aten::slice",
                                              "aten::transpose"};
  return node.op && names.contains(node.op->schema().name());
}

/// A hash of what the node computes, and from which values. `origins` has one for each slot.
std::uint64_t origin_of(const Node& node, const std::vector<std::uint64_t>& origins) {
  const std::string name = computing_name(node);
  if (name.empty() && node.graphs.empty() && !selects(node)) {
    const bool passes_on = !node.inputs.empty() && node.inputs.front().kind == Operand::Kind::tensor;
    return passes_on ? origins[node.inputs.front().slot] : 0;
  }
  std::uint64_t hash = hash_of(name);
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.op && varies_by_export(node.op->schema().arguments().at(i).name())) continue;
    const std::span argument(&node.inputs[i], 1);
    for_each_leaf(argument, [&](const Operand& leaf) {
      if (leaf.kind == Operand::Kind::tensor) hash = mix({hash, origins[leaf.slot]});
      if (leaf.kind == Operand::Kind::constant && !leaf.constant.isTensor())
        hash = mix({hash, hash_of(concat(leaf.constant))});
    });
  }
  return hash;
}

}  // namespace

std::vector<double> dropout_rates(const ExportedProgram& program) {
  std::vector<double> rates;
  for_each_node(program.graph, [&](const Node& node) {
    if (node.name.find("dropout") != std::string::npos && node.inputs.size() > 1 &&
        node.inputs[1].constant.isDouble())
      rates.push_back(node.inputs[1].constant.toDouble());
  });
  return rates;
}

std::string summarize_graph(const ExportedProgram& program) {
  using Kind = ExportedProgram::Input::Kind;
  std::vector<std::uint64_t> origins(program.graph.slots);
  for (std::size_t i = 0, users = 0; i < program.inputs.size(); ++i) {
    const Kind kind = program.inputs[i].kind;
    if (const Operand& input = program.graph.inputs[i]; input.is_computed() && kind != Kind::constant)
      origins[input.slot] = kind == Kind::user ? ++users : hash_of(program.inputs[i].name);
  }
  std::map<std::string, int> counts;
  std::uint64_t order = 0;
  const auto add = [&](const Node& node, std::uint64_t origin) {
    const std::string name = computing_name(node);
    if (name.empty()) return;
    ++counts[name];
    order = mix({order, hash_of(name), origin});
  };
  const std::vector<bool> dependent = dependent_slots(program.graph, program.inputs_of(Kind::user));
  for (const Node& node : program.graph.nodes) {
    const std::uint64_t origin = origin_of(node, origins);
    std::uint64_t place = 0;
    for_each_slot(node.outputs, [&](Slot slot) { origins[slot] = origin + place++; });
    bool sees_data = false;
    for_each_slot(node.inputs, [&](Slot slot) { sees_data = sees_data || dependent[slot]; });
    if (!sees_data) continue;
    add(node, origin);
    for (const Graph& inner : node.graphs) for_each_node(inner, [&](const Node& one) { add(one, 0); });
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(concat(name, ' ', count));
  return concat(join(parts, 40), " (", std::hex, order >> 32U, ')');
}

}  // namespace fulmen::detail
