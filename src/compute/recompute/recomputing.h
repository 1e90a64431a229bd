#pragma once

namespace fulmen::detail {

/// Whether `recompute` is running its function for the second time, on this thread.
inline thread_local bool is_recomputing = false;

}  // namespace fulmen::detail
