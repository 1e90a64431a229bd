#pragma once

#include <functional>
#include <string>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/placement.h"

// The c10d backends that carry a group's collectives. Making one is itself collective.
namespace fulmen::detail {

using Backend = c10::intrusive_ptr<c10d::Backend>;
using Store = c10::intrusive_ptr<c10d::Store>;

/// It binds to `network_interface` if one is named, and to `address` otherwise.
Backend make_gloo(const Store& store, const Placement& place, const std::string& address,
                  const std::string& network_interface);

/// For the ranks of one machine; null on every rank if any cannot map the memory. A collective runs when its
/// `wait` is called, and calls `idle` every 50 ms until the other ranks come; `idle` may throw.
Backend make_shared_memory(const Store& store, const Placement& place, std::function<void()> idle);

}  // namespace fulmen::detail
