#pragma once

#include "trainer/run.h"

// What the ranks of ddp_spawn give to their caller.
namespace fulmen::detail {

/// Writes the weights, all registered state and the result, if this is its node's first rank. Collective.
void hand_back(Run& run, const FitResult& result, const Descriptor& file);

/// Puts them into the caller's objects. Returns the result, and the signal that stopped the ranks, or 0.
std::pair<FitResult, int> take_back(const Cast& cast, Descriptor file);

}  // namespace fulmen::detail
