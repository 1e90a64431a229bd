#pragma once

namespace fulmen {
class Context;
}

// What a thread knows of the step that it is working on.
namespace fulmen::detail {

/// The context of the `training_step` that this thread is in, or null. Layers that communicate need it.
inline thread_local Context* training_context = nullptr;

/// Whether `recompute` is running its function for the second time.
inline thread_local bool is_recomputing = false;

}  // namespace fulmen::detail
