#pragma once

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

namespace fulmen::detail {

/// The multiply-adds that make a thread worth waking, and what any other operation on a float counts as.
inline constexpr std::int64_t work_of_a_thread = 1 << 18;
inline constexpr std::int64_t work_of_an_element = 8;

/// Within a thread's part of some work, it is alone.
inline std::int64_t usable_threads() {
  return at::in_parallel_region() ? 1 : at::get_num_threads();
}

/// Calls `work(first, end)` on parts of a range, each of whose items has that `cost`. `at::parallel_for`
/// would use one thread, as Fulmen is not compiled with OpenMP.
template <class Work>
void in_parallel(std::int64_t size, std::int64_t cost, Work work) {
  if (size == 1 || size * cost < 2 * work_of_a_thread || usable_threads() == 1) {
    work(0, size);
    return;
  }
  const auto call = [](std::int64_t first, std::int64_t end, void* given) {
    (*static_cast<Work*>(given))(first, end);
  };
  TORCH_CHECK(torch_parallel_for(0, size, at::divup(work_of_a_thread, cost), call, &work) == 0,
              "a kernel has failed");
}

}  // namespace fulmen::detail
