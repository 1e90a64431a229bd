#pragma once

#include <set>

#include "compute/exported/graph.h"

// What a graph writes to in place, directly or through views.
namespace fulmen::detail {

/// The places of the inputs that it writes to.
std::set<std::size_t> changed_inputs(const Graph& graph);

/// For each output, whether it follows from the values of the inputs for which `sources` holds, be it through
/// a write or through a number. Their shapes do not count.
std::vector<bool> dependent_outputs(const Graph& graph, const std::vector<bool>& sources);

/// Whether `reshape` gives a view or a copy depends on a tensor's layout, and so would the effect of a later
/// write. This gives each tensor for which that matters the layout that it had in the export. Where
/// `is_state` holds, an input cannot be replaced, and another layout is an error.
void pin_layouts(Graph& graph, const std::vector<bool>& is_state);

/// Gives a `tensor` the layout that it had in the export. If it `is_state` and has another, the node throws.
Node layout_node(const Operand& tensor, bool is_state, const std::string& module);

}  // namespace fulmen::detail
