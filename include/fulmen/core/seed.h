#pragma once

#include <cstdint>

namespace fulmen {

/// Seeds LibTorch's generators and `std::rand`. Call it before building the model. Shuffling, per-sample
/// randomness and each rank's dropout all derive from LibTorch's seed.
void seed_everything(std::uint64_t seed);

}  // namespace fulmen
