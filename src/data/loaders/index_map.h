#pragma once

#include <cstdint>
#include <functional>

#include <ATen/core/Tensor.h>

// Orders of samples that need not be held in memory. Checkpoints rely on them never changing.
namespace fulmen::detail {

/// Gives the sample that has a certain place in an order.
using IndexMap = std::function<std::int64_t(std::int64_t place)>;

/// The order that a contiguous int64 tensor lists.
IndexMap table_of(const at::Tensor& samples);

/// A random order of the numbers below `size`. A long one is computed place by place, unless `in_memory`.
IndexMap shuffled(std::int64_t size, std::uint64_t seed, bool in_memory);

/// Whether a split of that many samples is computed place by place, unless it has to be in memory.
bool is_large_split(std::int64_t size);

/// The samples from `first` to before `end` of a random order. If they are in memory, they are sorted.
IndexMap split_part(std::int64_t size, std::uint64_t seed, std::int64_t first, std::int64_t end,
                    bool in_memory);

}  // namespace fulmen::detail
