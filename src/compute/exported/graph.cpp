#include "compute/exported/graph.h"

namespace fulmen::detail {

std::vector<bool> dependent_slots(const Graph& graph, const std::vector<bool>& sources) {
  std::vector<bool> dependent(graph.slots);
  const auto mark = [&](const Operand& leaf) {
    if (leaf.kind == Operand::Kind::tensor) dependent[leaf.slot] = true;
  };
  for (std::size_t i = 0; i < std::min(sources.size(), graph.inputs.size()); ++i) {
    if (sources[i]) mark(graph.inputs[i]);
  }
  for (const Node& node : graph.nodes) {
    bool depends = false;
    for_each_slot(node.inputs, [&](Slot slot) { depends = depends || dependent[slot]; });
    if (depends) for_each_leaf(node.outputs, mark);
  }
  return dependent;
}

std::vector<bool> passed_on(const Node& node, const std::vector<bool>& dependent) {
  std::vector<bool> passed;
  for (std::size_t i = first_passed_input(node).value_or(SIZE_MAX); i < node.inputs.size(); ++i) {
    passed.push_back(node.inputs[i].is_computed() && dependent[node.inputs[i].slot]);
  }
  return passed;
}

}  // namespace fulmen::detail
