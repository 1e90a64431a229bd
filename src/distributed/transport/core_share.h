#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

namespace fulmen::detail {

/// Collective. See `core_share`.
double agree_on_core_share(c10d::Store& store, int world_size);

}  // namespace fulmen::detail
