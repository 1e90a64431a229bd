#pragma once

#include "train/loop/run.h"

// What the ranks of ddp_spawn give to their caller.
namespace fulmen::detail {

/// How a call has ended.
struct Outcome {
  FitResult result;
  /// The signal that stopped the ranks, or 0.
  int signal = 0;
  FinalState final_state = {};
  FULMEN_FIELDS(result, signal, final_state)
};

/// Writes the weights, all registered state and the outcome, if this is its node's first rank. Collective.
void hand_back(Group& group, const Participants& participants, const Optimizers& optimizers, Outcome outcome,
               const Descriptor& file);

/// Puts them into the caller's objects.
Outcome take_back(const Participants& participants, Descriptor file);

}  // namespace fulmen::detail
