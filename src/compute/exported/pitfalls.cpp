#include "compute/exported/pitfalls.h"

#include <iomanip>

#include "base/core/text.h"
#include "compute/exported/archive.h"

namespace fulmen::detail {
namespace {

std::string lost_backward_of(const Graph& graph) {
  std::map<Node::LostBackward, std::set<std::string>> callers;
  for_each_node(graph, [&](const Node& node) {
    if (node.lost_backward != Node::LostBackward::none)
      callers[node.lost_backward].insert(printable(node.module_class));
  });
  if (callers.contains(Node::LostBackward::checkpoint)) {
    return concat("it runs ", join(callers.at(Node::LostBackward::checkpoint)),
                  " in a reentrant torch.utils.checkpoint, through which an export has no gradient; pass "
                  "use_reentrant=False, or export it with ",
                  checked_export);
  }
  if (callers.empty()) return {};
  return concat("it calls a torch.autograd.Function in ", join(callers.begin()->second),
                ", or a module that is not registered and looks like one, and an export drops a function's "
                "backward; export it with ",
                checked_export,
                ", which checks whether that matters. If it does, write the function with detach(), as in "
                "x + (x.round() - x).detach()");
}

/// An export takes one tensor for one input, so it never reads the other that had the same example.
std::string lost_input_of(const ExportedProgram& program, const std::filesystem::path& path) {
  std::set<Slot> read;
  const auto note = [&](Slot slot) { read.insert(slot); };
  for (const Node& node : program.graph.nodes) for_each_slot(node.inputs, note);
  for_each_slot(program.graph.outputs, note);
  std::vector<std::pair<std::string, bool>> inputs;
  for (std::size_t i = 0, next = 0; i < program.inputs.size(); ++i) {
    if (program.inputs[i].kind != ExportedProgram::Input::Kind::user) continue;
    const InputCheck::Input& input = program.check.inputs().at(next++);
    if (!input.is_number) inputs.emplace_back(input.name, read.contains(program.graph.inputs[i].slot));
  }
  if (std::ranges::all_of(inputs, [](const auto& input) { return input.second; })) return {};

  const std::vector<at::Tensor> examples = read_examples(path);
  if (examples.size() != inputs.size()) return {};
  for (std::size_t lost = 0; lost < inputs.size(); ++lost) {
    for (std::size_t kept = 0; kept < inputs.size() && !inputs[lost].second; ++kept) {
      if (!inputs[kept].second || !examples[lost].is_set_to(examples[kept])) continue;
      return concat("one tensor was the example for ", std::quoted(inputs[lost].first), " and ",
                    std::quoted(inputs[kept].first), ", so it never reads its input ", inputs[lost].first,
                    "; give each input a tensor of its own, or export it with ", checked_export);
    }
  }
  return {};
}

}  // namespace

Pitfalls find_pitfalls(const ExportedProgram& program, const std::filesystem::path& path) {
  return {.lost_backward = lost_backward_of(program.graph), .lost_input = lost_input_of(program, path)};
}

}  // namespace fulmen::detail
