#include "data/loaders/index_map.h"

#include <bit>

#include "base/core/random.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t most_shuffled_in_memory = 1U << 22U;
// Stored runs depend on this limit: another one would give their resumes another split.
constexpr std::int64_t most_split_in_memory = 1U << 26U;

/// A Feistel network permutes all numbers of an even count of bits. A result that is too large goes through
/// it again, which permutes the numbers below `size`.
IndexMap computed_permutation(std::int64_t size, std::uint64_t seed) {
  constexpr std::uint64_t rounds = 6;
  const auto end = static_cast<std::uint64_t>(size);
  const auto half = static_cast<unsigned>((std::bit_width(end - 1) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  return [=](std::int64_t place) {
    auto number = static_cast<std::uint64_t>(place);
    do {
      for (std::uint64_t round = 0; round < rounds; ++round) {
        const std::uint64_t low = number & mask;
        number = (low << half) | ((number >> half) ^ (mix({seed, round, low}) & mask));
      }
    } while (number >= end);
    return static_cast<std::int64_t>(number);
  };
}

}  // namespace

IndexMap table_of(const at::Tensor& samples) {
  return [owner = samples, table = samples.const_data_ptr<std::int64_t>()](std::int64_t place) {
    return table[place];
  };
}

IndexMap shuffled(std::int64_t size, std::uint64_t seed, bool in_memory) {
  return in_memory || size <= most_shuffled_in_memory ? table_of(permutation(size, seed))
                                                      : computed_permutation(size, seed);
}

bool is_large_split(std::int64_t size) {
  return size > most_split_in_memory;
}

IndexMap split_part(std::int64_t size, std::uint64_t seed, std::int64_t first, std::int64_t end,
                    bool in_memory) {
  if (in_memory) return table_of(std::get<0>(permutation(size, seed).slice(0, first, end).sort()));
  return
      [order = computed_permutation(size, seed), first](std::int64_t place) { return order(first + place); };
}

}  // namespace fulmen::detail
