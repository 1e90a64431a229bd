#pragma once

#include <fulmen/trainer/context.h>

namespace fulmen::detail {

/// The context of the `training_step` that this thread is in, or null. Layers that communicate need it.
inline thread_local Context* training_context = nullptr;

}  // namespace fulmen::detail
