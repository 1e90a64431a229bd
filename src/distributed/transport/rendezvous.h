#pragma once

#include <functional>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/launch/placement.h"
#include "distributed/transport/sockets.h"

namespace fulmen::detail {

/// What a rank has once all have joined.
struct Connections {
  /// By rank: rank 0 has a socket to every other, and they have one to it.
  std::vector<LineSocket> sockets;
  /// This attempt's own store, in which c10d's backends find each other.
  c10::intrusive_ptr<c10d::Store> store;
  /// The address at which other ranks reach this one.
  std::string address = "127.0.0.1";
};

/// Call before a node's ranks start. On rank 0 it returns the listening socket, and puts its port in `place`.
Descriptor prepare_rendezvous(Placement& place);

/// These wait for all ranks, calling `check` now and then: the first on rank 0, the second on the others.
Connections host_job(const Placement& place, Descriptor listener, std::chrono::milliseconds timeout,
                     const std::function<void()>& check);
Connections join_job(const Placement& place, std::chrono::milliseconds timeout,
                     const std::function<void()>& check);

}  // namespace fulmen::detail
