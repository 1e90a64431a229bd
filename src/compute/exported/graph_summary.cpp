#include "compute/exported/graph_summary.h"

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
  std::string name = schema.name().substr(schema.name().rfind(':') + 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.pop_back();
  const bool only_copies =
      name == "clone" || name == "_to_copy" || name == "_unsafe_view" || name == "type_as" || name == "copy";
  return is_view || only_copies || result.type()->kind() != c10::TypeKind::TensorType ||
                 name.find("dropout") != std::string::npos
             ? ""
             : name;
}

}  // namespace

std::string summarize_graph(const ExportedProgram& program) {
  std::map<std::string, int> counts;
  std::uint64_t order = 0;
  const auto add = [&](const Node& node) {
    const std::string name = computing_name(node);
    if (name.empty()) return;
    ++counts[name];
    order = mix({order, hash_of(name)});
  };
  const std::vector<bool> dependent =
      dependent_slots(program.graph, program.inputs_of(ExportedProgram::Input::Kind::user));
  for (const Node& node : program.graph.nodes) {
    bool sees_data = false;
    for_each_slot(node.inputs, [&](Slot slot) { sees_data = sees_data || dependent[slot]; });
    if (!sees_data) continue;
    add(node);
    for (const Graph& inner : node.graphs) for_each_node(inner, add);
  }
  std::vector<std::string> parts;
  parts.reserve(counts.size());
  for (const auto& [name, count] : counts) parts.push_back(concat(name, ' ', count));
  return concat(join(parts, 40), " (", std::hex, order >> 48U, ')');
}

}  // namespace fulmen::detail
