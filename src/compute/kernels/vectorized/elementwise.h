#pragma once

#include <numbers>

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

/// The loop over a function of vectors.
template <auto function, class... Inputs>
[[gnu::flatten]] void each(std::int64_t size, float* result, const Inputs*... inputs) {
  map(size, result, function, inputs...);
}

inline Floats add(Floats x, Floats y) {
  return x + y;
}

// The backward passes of these two are given the output.

inline Floats relu(Floats x) {
  return at::vec::clamp_min(x, Floats(0));
}

inline Floats relu_backward(Floats gradient, Floats y) {
  return Floats::blendv(gradient, Floats(0), y <= Floats(0));
}

inline Floats tanh(Floats x) {
  const Floats decay = (x.abs() * Floats(-2)).exp_u20();
  const Floats far = ((Floats(1) - decay) / (Floats(1) + decay)) | (x & Floats(-0.0F));
  // Near 0 that difference cancels, and Taylor's series takes over.
  Floats near(62.0F / 2835);
  for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
    near = at::vec::fmadd(near, x * x, Floats(term));
  return Floats::blendv(near * x, far, x.abs() >= Floats(0.3F));
}

inline Floats tanh_backward(Floats gradient, Floats y) {
  return gradient * at::vec::fnmadd(y, y, Floats(1));
}

// The backward passes of the others are given the input.

/// It loses a NaN, which its callers keep by way of `x`.
inline Floats sigmoid(Floats x) {
  return Floats(1) / (Floats(1) + x.neg().exp_u20());
}

inline Floats silu(Floats x) {
  return x * sigmoid(x);
}

inline Floats silu_backward(Floats gradient, Floats x) {
  const Floats gate = sigmoid(x);
  return gradient * gate * at::vec::fmadd(x, Floats(1) - gate, Floats(1));
}

/// The standard normal distribution at `x`, given exp(-x^2 / 2). This is Abramowitz and Stegun's 7.1.26,
/// which is off by less than 1e-7.
inline Floats normal_share_below(Floats x, Floats bell) {
  const Floats t =
      Floats(1) / at::vec::fmadd(x.abs(), Floats(0.3275911F / std::numbers::sqrt2_v<float>), Floats(1));
  Floats series(1.061405429F / 2);
  for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
    series = at::vec::fmadd(series, t, Floats(term / 2));
  const Floats tail = series * t * bell;
  return Floats::blendv(Floats(1) - tail, tail, x < Floats(0));
}

inline Floats gelu(Floats x) {
  return x * normal_share_below(x, (x * x * Floats(-0.5F)).exp_u20());
}

inline Floats gelu_backward(Floats gradient, Floats x) {
  constexpr float density_at_zero = std::numbers::inv_sqrtpi_v<float> / std::numbers::sqrt2_v<float>;
  const Floats bell = (x * x * Floats(-0.5F)).exp_u20();
  return gradient * at::vec::fmadd(x * bell, Floats(density_at_zero), normal_share_below(x, bell));
}

/// GELU's approximation by tanh is x * sigmoid(linear * x + cubic * x^3).
inline constexpr float gelu_linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
inline constexpr float gelu_cubic = 0.044715F * gelu_linear;

inline Floats tanh_gelu(Floats x) {
  return x * sigmoid(x * at::vec::fmadd(x * x, Floats(gelu_cubic), Floats(gelu_linear)));
}

inline Floats tanh_gelu_backward(Floats gradient, Floats x) {
  const Floats gate = sigmoid(x * at::vec::fmadd(x * x, Floats(gelu_cubic), Floats(gelu_linear)));
  const Floats slope = at::vec::fmadd(x * x, Floats(3 * gelu_cubic), Floats(gelu_linear));
  return gradient * at::vec::fmadd(gate * (Floats(1) - gate) * x, slope, gate);
}

/// In place. `inside` gets a word for each vector, with a bit for each value that lay between the limits.
[[gnu::flatten]] inline void clamp(std::int64_t size, float* values, std::uint16_t* inside, float least,
                                   float most) {
  in_vectors(size, [&](std::int64_t first, auto count) {
    const Floats x = Floats::loadu(values + first, count);
    const Floats is_inside = (x > Floats(least)) & (x < Floats(most)) & Floats(1);
    *inside++ = static_cast<std::uint16_t>(~is_inside.zero_mask());
    at::vec::clamp(x, Floats(least), Floats(most)).store(values + first, count);
  });
}

[[gnu::flatten]] inline void clamp_backward(std::int64_t size, float* result, const float* gradient,
                                            const std::uint16_t* inside) {
  const Words bits = Words(1) << Words::arange(0, 1);
  in_vectors(size, [&](std::int64_t first, auto count) {
    const Floats passes = at::vec::cast<float>((Words(*inside++) & bits) == bits);
    (Floats::loadu(gradient + first, count) & passes).store(result + first, count);
  });
}

inline void adam(std::int64_t size, float* weight, float* mean, float* square, const float* gradient,
                 const AdamStep& step) {
  in_vectors(size, [=](std::int64_t first, auto count) {
    const auto load = [&](const float* values) { return Floats::loadu(values + first, count); };
    const Floats w = load(weight);
    const Floats g = step.coupled_decay == 0 ? load(gradient)
                                             : at::vec::fmadd(w, Floats(step.coupled_decay), load(gradient));
    const Floats m = at::vec::fmadd(load(mean), Floats(step.beta1), g * Floats(step.one_less_beta1));
    const Floats v = at::vec::fmadd(load(square), Floats(step.beta2), g * Floats(step.one_less_beta2) * g);
    const Floats change =
        m * Floats(step.step_size) / at::vec::fmadd(v.sqrt(), Floats(step.root_factor), Floats(step.eps));
    m.store(mean + first, count);
    v.store(square + first, count);
    at::vec::fmsub(w, Floats(step.weight_factor), change).store(weight + first, count);
  });
}

}  // namespace fulmen::detail::CPU_CAPABILITY
