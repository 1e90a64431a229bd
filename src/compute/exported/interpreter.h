#pragma once

#include <set>
#include <span>
#include <vector>

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// Does once what need not be done at each run: it gives constants the types that their operators take, and
/// finds when each value can be freed. Throws if the graph makes no sense.
void prepare(Graph& graph);

/// Before `prepare`: makes each call of one of these submodules a node that is recomputed.
void recompute_modules(Graph& graph, const std::set<std::string>& modules);

/// Calls the operators of a prepared graph through LibTorch's dispatcher, so autograd records them as usual.
std::vector<c10::IValue> interpret(const Graph& graph, std::span<const c10::IValue> inputs);

}  // namespace fulmen::detail
