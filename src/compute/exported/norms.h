#pragma once

#include "compute/exported/graph.h"

// Norms that take their statistics from their input.
namespace fulmen::detail {

Node::Statistics statistics_of(const Node& node);

/// `call_operator` for a node that has such statistics.
void call_norm(const Node& node, std::vector<c10::IValue>& stack);

}  // namespace fulmen::detail
