#pragma once

#include <functional>
#include <string>
#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "distributed/placement.h"
#include "distributed/sockets.h"

namespace fulmen::detail {

/// What a rank has once all have met.
struct Meeting {
  /// By rank: rank 0 has a line to every other, and they have one to it.
  std::vector<LineSocket> lines;
  /// This attempt's own store, in which c10d's backends find each other.
  c10::intrusive_ptr<c10d::Store> store;
  /// The address at which other ranks reach this one.
  std::string address;
};

/// Throws if the limit on open files is too low for the job. c10d would not fail, but try again and again.
void expect_room_to_meet(const Placement& place);

/// The socket at which rank 0 awaits the others.
Descriptor open_door(const Placement& place);

/// Waits for all ranks, calling `check` now and then. Only rank 0 has a `door`.
Meeting meet(const Placement& place, Descriptor door, std::chrono::milliseconds timeout,
             const std::function<void()>& check);

/// "rank 3" or "ranks 1, 2".
std::string ranks_text(const std::vector<int>& ranks);

}  // namespace fulmen::detail
