#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include "compute/kernels/vector_kernels.h"

// This folder is compiled once for each instruction set, into a namespace of that name. It must instantiate
// nothing else that other files may link to, so it includes little.
namespace fulmen::detail::CPU_CAPABILITY {

using Floats = at::vec::Vectorized<float>;
using Words = at::vec::Vectorized<std::int32_t>;
inline constexpr int lanes = Floats::size();

/// Calls `work(first, count)` for each vector's worth of `size` elements.
template <class Work>
[[gnu::always_inline]] inline void in_vectors(std::int64_t size, const Work& work) {
  std::int64_t first = 0;
  for (; first + lanes <= size; first += lanes) work(first, std::integral_constant<int, lanes>());
  if (first < size) work(first, static_cast<int>(size - first));
}

template <class Function, class... Inputs>
[[gnu::always_inline]] inline void map(std::int64_t size, float* result, const Function& function,
                                       const Inputs*... inputs) {
  in_vectors(size, [&](std::int64_t first, auto count) {
    function(Floats::loadu(inputs + first, count)...).store(result + first, count);
  });
}

inline float sum_of(const Floats& x) {
  return at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return a + b; }, x);
}

/// The sum of `term(first, count)` over a row.
template <class Term>
[[gnu::always_inline]] inline float sum_over(std::int64_t size, const Term& term) {
  Floats sum(0);
  in_vectors(
      size, [&](std::int64_t first, auto count) { sum = Floats::set(sum, sum + term(first, count), count); });
  return sum_of(sum);
}

}  // namespace fulmen::detail::CPU_CAPABILITY
