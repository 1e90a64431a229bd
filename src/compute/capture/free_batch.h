#pragma once

#include <array>

#include "compute/capture/recording.h"

namespace fulmen::detail {

/// Three of these settle a polynomial of the second degree, and the last one tests it.
inline constexpr std::array<std::int64_t, 4> recorded_batch_sizes = {2, 3, 4, 7};
inline constexpr const char* batch_symbol = "s0";

/// One graph for any batch size, from a recording at each of those. The batch size is that of the user's
/// `input` in that `dimension`. Throws, and names the operator, where the recordings differ in anything but
/// numbers that are such polynomials in it.
Recording with_free_batch(const std::array<Recording, recorded_batch_sizes.size()>& recordings,
                          std::size_t input, std::int64_t dimension);

}  // namespace fulmen::detail
