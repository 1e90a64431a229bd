#pragma once

namespace fulmen::detail {

struct KernelChoice {
  /// `TrainerOptions::tuned_kernels`: those below autograd, which keep LibTorch's derivatives.
  bool tuned_kernels = false;
  /// `TrainerOptions::compile`: those above it, which bring their own.
  bool fused_nodes = false;
  /// Whether it needs an `Interception` in any case.
  bool intercepts = false;
};

/// What this thread's `KernelScope` has asked for, and the processor allows.
inline thread_local KernelChoice chosen_kernels;

}  // namespace fulmen::detail
