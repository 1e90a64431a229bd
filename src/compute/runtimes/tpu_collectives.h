#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace fulmen::detail {

/// Collective. TorchTPU's process group, for ranks whose steps may differ, as with a short last batch.
///
/// A program that holds a collective must be the same on all chips. So collectives are put off until one is
/// awaited, and then run together, in a program that holds nothing else. By then, every rank must have
/// started the same ones.
c10::intrusive_ptr<c10d::Backend> make_tpu_collectives(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size);

}  // namespace fulmen::detail
