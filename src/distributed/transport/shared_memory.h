#pragma once

#include <functional>

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace fulmen::detail {

/// A c10d backend for two or more ranks of one machine; null on every rank if any cannot map the memory. A
/// collective takes contiguous tensors, and runs when its `wait` is called. It calls `poll`, which may throw,
/// every 50 ms until the other ranks come. `gather` and `scatter` take tensors of different sizes, and their
/// root is rank 0.
/// A rank that has a core to itself `spins` for a moment before it sleeps.
c10::intrusive_ptr<c10d::Backend> make_shared_memory(c10d::Store& store, int rank, int size, bool spins,
                                                     std::function<void()> poll);

}  // namespace fulmen::detail
