#pragma once

#include <cstring>

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

// The Mersenne twister MT19937, which LibTorch's generator for the CPU runs one word at a time.

using Unsigned [[gnu::vector_size(sizeof(Floats))]] = std::uint32_t;

[[gnu::always_inline]] inline Unsigned bits_of(const Floats& x) {
  Unsigned bits;
  x.store(&bits);
  return bits;
}

/// Replaces the 624 words of a state by the next ones. It needs room for twice as many.
[[gnu::flatten]] inline void twist(std::uint32_t* state) {
  constexpr int size = 624;
  constexpr int distance = 397;
  const auto word = [state](int place) { return bits_of(Floats::loadu(state + place)); };
  for (int i = 0; i < size; i += lanes) {
    const Unsigned mixed = (word(i) & 0x8000'0000U) | (word(i + 1) & 0x7fff'ffffU);
    const Unsigned next = word(i + distance) ^ (mixed >> 1U) ^ (-(mixed & 1U) & 0x9908'b0dfU);
    Floats::loadu(&next).store(state + size + i);
  }
  std::memcpy(state, state + size, size * sizeof *state);
}

/// Each result takes two `words` of a state. It is 1 if the last 53 bits that they give are below `limit`.
[[gnu::flatten]] inline void draw_bernoulli(std::int64_t size, float* result, const std::uint32_t* words,
                                            std::uint64_t limit) {
  const auto tempered = [](const Floats& bits) {
    Unsigned y = bits_of(bits);
    y ^= y >> 11U;
    y ^= (y << 7U) & 0x9d2c'5680U;
    y ^= (y << 15U) & 0xefc6'0000U;
    return y ^ (y >> 18U);
  };
  const auto high_limit = static_cast<std::uint32_t>(limit >> 32U);
  const auto low_limit = static_cast<std::uint32_t>(limit);
  in_vectors(size, [&](std::int64_t first, auto count) {
    const std::uint32_t* const pairs = words + (2 * first);
    const auto [even, odd] = at::vec::deinterleave2(Floats::loadu(pairs), Floats::loadu(pairs + lanes));
    const Unsigned high = tempered(even) & 0x1f'ffffU;
    const auto is_below = (high < high_limit) | ((high == high_limit) & (tempered(odd) < low_limit));
    (Floats::loadu(&is_below) & Floats(1)).store(result + first, count);
  });
}

}  // namespace fulmen::detail::CPU_CAPABILITY
