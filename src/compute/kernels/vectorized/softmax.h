#pragma once

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

/// LibTorch's fast exponential, which alone would lose a NaN.
inline Floats exp(const Floats& x) {
  return Floats::blendv(x.exp_u20(), x, x.isnan());
}

/// The greatest of `value(first, count)` over a row. It may pass a NaN over.
template <class Value>
[[gnu::always_inline]] inline float greatest_over(std::int64_t size, const Value& value) {
  Floats greatest(-INFINITY);
  in_vectors(size, [&](std::int64_t first, auto count) {
    greatest = Floats::set(greatest, at::vec::clamp_min(greatest, value(first, count)), count);
  });
  return at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return at::vec::clamp_min(a, b); },
                                        greatest);
}

[[gnu::flatten]] inline void log_softmax(std::int64_t size, float* result, const float* input) {
  const auto load = [&](std::int64_t first, auto count) { return Floats::loadu(input + first, count); };
  const Floats greatest(greatest_over(size, load));
  const Floats log_sum(logf(sum_over(size, [&](std::int64_t first, auto count) {
    // While the core is busy, it fetches the place of the results, and the next row.
    __builtin_prefetch(result + first, 0, 2);
    __builtin_prefetch(input + size + first, 0, 2);
    return exp(load(first, count) - greatest);
  })));
  map(size, result, [&](Floats x) { return x - greatest - log_sum; }, input);
}

[[gnu::flatten]] inline void scaled_exp(std::int64_t size, float* result, const float* input, float factor) {
  map(size, result, [factor](Floats x) { return exp(x) * Floats(factor); }, input);
}

/// Of `input * scale`, plus `mask` if there is one. Returns the logarithm of the denominator. As in
/// attention, a row that is all masked out gives zeros.
[[gnu::flatten]] inline float softmax(std::int64_t size, float* result, const float* input, float scale,
                                      const float* mask) {
  float greatest = greatest_over(size, [&](std::int64_t first, auto count) {
    Floats x = Floats::loadu(input + first, count) * Floats(scale);
    if (mask != nullptr) x += Floats::loadu(mask + first, count);
    x.store(result + first, count);
    return x;
  });
  if (greatest == -INFINITY) greatest = 0;
  const float sum = sum_over(size, [&](std::int64_t first, auto count) {
    const Floats share = exp(Floats::loadu(result + first, count) - Floats(greatest));
    share.store(result + first, count);
    return share;
  });
  if (sum == 0) return 0;
  map(size, result, [factor = Floats(1 / sum)](Floats share) { return share * factor; }, result);
  return greatest + logf(sum);
}

/// In place.
[[gnu::flatten]] inline void softmax_backward(std::int64_t size, float* gradient, const float* output,
                                              float scale) {
  const Floats mean(sum_over(size, [&](std::int64_t first, auto count) {
    return Floats::loadu(gradient + first, count) * Floats::loadu(output + first, count);
  }));
  map(size, gradient, [&](Floats g, Floats y) { return (g - mean) * y * Floats(scale); }, gradient, output);
}

}  // namespace fulmen::detail::CPU_CAPABILITY
