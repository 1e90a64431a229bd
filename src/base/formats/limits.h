#pragma once

#include <cstdint>

#include <fulmen/core/error.h>

// What the readers accept. docs/reference/limits.md states these.
namespace fulmen::detail::limits {

inline constexpr int nesting = 100;
inline constexpr std::size_t objects = 8'000'000;
/// Objects that wait to be put into a container. Python adds them 1,000 at a time.
inline constexpr std::size_t pending_objects = 200'000;
/// How many times its own size a pickle may expand to, by way of repeated references.
inline constexpr std::uint64_t expansion = 256;
inline constexpr std::size_t dimensions = 64;
/// How many times the elements of its storage a tensor may have, by way of strides of 0.
inline constexpr std::int64_t broadcast = 4096;
inline constexpr std::uint64_t safetensors_header = 16U << 20U;
inline constexpr std::uint64_t shard_index = 64U << 20U;
inline constexpr std::uint64_t exported_graph = 128U << 20U;
/// NumPy's own limit.
inline constexpr std::uint64_t npy_header = 10'000;

[[noreturn]] inline void too_deep() {
  throw Error("it is nested past the limit of ", nesting, " levels");
}

}  // namespace fulmen::detail::limits
