#include "compute/exported/pitfalls.h"

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "compute/exported/modes.h"

namespace fulmen::detail {
namespace {

std::set<std::string> changed_and_unsaved(const ExportedProgram& program) {
  std::set<std::size_t> changed = changed_inputs(program.graph);
  for (const auto& [output, input] : program.mutations) changed.insert(input);
  std::set<std::string> names;
  for (const std::size_t input : changed) {
    if (program.inputs[input].is_unsaved()) names.insert(printable(program.inputs[input].name));
  }
  return names;
}

std::set<std::string> callers_of_lost_backward(const Graph& graph) {
  std::set<std::string> classes;
  for_each_node(graph, [&](const Node& node) {
    if (node.has_lost_backward) classes.insert(printable(node.module_class));
  });
  return classes;
}

std::set<std::string> unread_inputs(const ExportedProgram& program) {
  std::set<Slot> read;
  const auto note = [&](Slot slot) { read.insert(slot); };
  for (const Node& node : program.graph.nodes) for_each_slot(node.inputs, note);
  for_each_slot(program.graph.outputs, note);
  std::set<std::string> names;
  for (std::size_t i = 0, next = 0; i < program.inputs.size(); ++i) {
    if (program.inputs[i].kind != ExportedProgram::Input::Kind::user) continue;
    const InputCheck::Input& input = program.check.inputs().at(next++);
    if (!read.contains(program.graph.inputs[i].slot)) names.insert(input.name);
  }
  return names;
}

}  // namespace

void warn_of_pitfalls(const ExportedProgram& program, const std::string& file) {
  const auto warn = [&](const char* start, const auto& names, const char* rest) {
    if (!names.empty()) rank_zero_warn(concat(file, start, join(names), rest));
  };
  warn(" changes ", changed_and_unsaved(program),
       ", which no checkpoint will hold; in Python, make it a persistent buffer");
  warn(" seems to call a torch.autograd.Function in ", callers_of_lost_backward(program.graph),
       ", and an export drops its backward; if that is not the derivative of its forward, write it with "
       "detach(), as in x + (x.round() - x).detach()");
  warn(" never reads its input ", unread_inputs(program),
       "; if one tensor was the example for several inputs, export it again with a tensor for each");
  warn(" holds only under conditions that Fulmen cannot check: ", program.check.unread_guards(),
       "; make sure that your inputs meet them");
}

}  // namespace fulmen::detail
