#pragma once

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// Before `prepare`: gives convolutions their images with channels last, which is faster on the CPU.
///
/// Nothing else can tell. The weights keep their layout. A tensor gets that of the export back before it
/// leaves the graph, or reaches an operator that is not known to be indifferent, such as a view or a dropout.
void convolve_with_channels_last(Graph& graph);

}  // namespace fulmen::detail
