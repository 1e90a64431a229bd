#pragma once

#include <vector>

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/core/files.h"

// The store in which c10d's backends find each other. `TCPStore` would listen for as long as the job runs,
// and let anyone read and write. This one has no port: it uses connections that have passed the handshake.
namespace fulmen::detail {

/// Rank 0's store. While it lives, a thread serves it to the other `ranks`.
c10::intrusive_ptr<c10d::Store> serve_store(std::vector<Descriptor> ranks, std::chrono::milliseconds timeout);

/// Another rank's view of that store.
c10::intrusive_ptr<c10d::Store> use_store(Descriptor rank_zero, std::chrono::milliseconds timeout);

/// Counts this rank in. If it `waits`, that lasts until all `ranks` have been counted.
inline void count_in(c10d::Store& store, const std::string& key, int ranks, bool waits) {
  if (store.add(key + "/ranks", 1) == ranks) store.set(key + "/all", "yes");
  if (waits) store.wait({key + "/all"});
}

}  // namespace fulmen::detail
