#pragma once

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

/// Calls `work(top, height, first, count)` for each vector's worth of columns, in each band of rows. Summing
/// in two levels keeps the rounding small, and the rows in the cache.
template <class Work>
[[gnu::always_inline]] inline void in_bands(const Matrix& rows, const Work& work) {
  constexpr std::int64_t band = 32;
  for (std::int64_t top = 0; top < rows.rows; top += band) {
    const std::int64_t height = rows.rows - top < band ? rows.rows - top : band;
    in_vectors(rows.columns, [&](std::int64_t first, auto count) { work(top, height, first, count); });
  }
}

/// The first band's sum starts the whole one.
[[gnu::always_inline]] inline void add_band(float* sum, Floats of_band, std::int64_t top, auto count) {
  (top == 0 ? of_band : of_band + Floats::loadu(sum, count)).store(sum, count);
}

[[gnu::flatten]] inline void sum_rows(float* sum, const Matrix& rows) {
  in_bands(rows, [&](std::int64_t top, std::int64_t height, std::int64_t first, auto count) {
    Floats total(0);
    for (std::int64_t i = top; i < top + height; ++i) total += Floats::loadu(rows.row(i) + first, count);
    add_band(sum + first, total, top, count);
  });
}

/// Each column's mean, and its sum of squared distances from that. Bands are merged by Chan's rule.
[[gnu::flatten]] inline void column_moments(float* mean, float* squares, const Matrix& rows) {
  in_bands(rows, [&](std::int64_t top, std::int64_t height, std::int64_t first, auto count) {
    const auto load = [&](std::int64_t i) { return Floats::loadu(rows.row(top + i) + first, count); };
    Floats own(0);
    const Floats origin = load(0);  // So equal values have an exact mean.
    for (std::int64_t i = 1; i < height; ++i) own += load(i) - origin;
    own = origin + (own / Floats(static_cast<float>(height)));
    Floats spread(0);
    for (std::int64_t i = 0; i < height; ++i) spread = at::vec::fmadd(load(i) - own, load(i) - own, spread);
    if (top > 0) {
      const Floats before = Floats::loadu(mean + first, count);
      const Floats step =
          (own - before) * Floats(static_cast<float>(height) / static_cast<float>(top + height));
      spread = at::vec::fmadd(step * (own - before), Floats(static_cast<float>(top)), spread);
      own = before + step;
    }
    own.store(mean + first, count);
    add_band(squares + first, spread, top, count);
  });
}

/// Each column's sum of `gradient`, and of `gradient * (input - mean)`.
[[gnu::flatten]] inline void column_gradients(float* sum, float* weighted, const Matrix& gradient,
                                              const Matrix& input, const float* mean) {
  in_bands(input, [&](std::int64_t top, std::int64_t height, std::int64_t first, auto count) {
    const Floats centre = Floats::loadu(mean + first, count);
    Floats plain(0);
    Floats times_input(0);
    for (std::int64_t i = top; i < top + height; ++i) {
      const Floats g = Floats::loadu(gradient.row(i) + first, count);
      plain += g;
      times_input = at::vec::fmadd(g, Floats::loadu(input.row(i) + first, count) - centre, times_input);
    }
    add_band(sum + first, plain, top, count);
    add_band(weighted + first, times_input, top, count);
  });
}

/// `gradient` may have no data.
[[gnu::flatten]] inline void scale_columns(const Matrix& result, const Matrix& input, const Matrix& gradient,
                                           const ColumnFactors& factors) {
  const auto forward = [](Floats x, Floats mean, Floats factor, Floats shift) {
    return at::vec::fmadd(x - mean, factor, shift);
  };
  const auto backward = [&](Floats g, Floats factor, auto... others) {
    return at::vec::fmadd(g, factor, forward(others...));
  };
  const auto [mean, of_input, shift, of_gradient] = factors;
  for (std::int64_t i = 0; i < input.rows; ++i) {
    if (gradient.data == nullptr) {
      map(input.columns, result.row(i), forward, input.row(i), mean, of_input, shift);
    } else {
      map(input.columns, result.row(i), backward, gradient.row(i), of_gradient, input.row(i), mean, of_input,
          shift);
    }
  }
}

/// `mean` gets each row's mean, and `scale` one over its standard deviation.
[[gnu::flatten]] inline void layer_norm(const Matrix& result, float* mean, float* scale, const Matrix& input,
                                        const float* weight, const float* bias, float eps) {
  const std::int64_t size = input.columns;
  const auto width = static_cast<float>(size);
  // Three loops, so that a row need not wait for the sums of the one before it.
  for (std::int64_t i = 0; i < input.rows; ++i) {
    const float origin = *input.row(i);  // So equal values have an exact mean.
    const float sum = sum_over(size, [&](std::int64_t first, auto count) {
      return Floats::loadu(input.row(i) + first, count) - Floats(origin);
    });
    mean[i] = origin + (sum / width);
  }
  for (std::int64_t i = 0; i < input.rows; ++i) {
    const float squares = sum_over(size, [&](std::int64_t first, auto count) {
      const Floats distance = Floats::loadu(input.row(i) + first, count) - Floats(mean[i]);
      return distance * distance;
    });
    scale[i] = 1 / sqrtf((squares / width) + eps);
  }
  for (std::int64_t i = 0; i < input.rows; ++i) {
    const auto normalize = [centre = Floats(mean[i]), factor = Floats(scale[i])](Floats x, Floats w,
                                                                                 Floats b) {
      return at::vec::fmadd((x - centre) * factor, w, b);
    };
    map(size, result.row(i), normalize, input.row(i), weight, bias);
  }
}

/// It adds to `of_weight` and `of_bias`.
[[gnu::flatten]] inline void layer_norm_backward(const Matrix& result, float* of_weight, float* of_bias,
                                                 const Matrix& gradient, const Matrix& input,
                                                 const float* mean, const float* scale, const float* weight) {
  const std::int64_t size = input.columns;
  const float share = 1 / static_cast<float>(size);
  for (std::int64_t i = 0; i < input.rows; ++i) {
    const Floats centre(mean[i]);
    const Floats factor(scale[i]);
    const float* const inputs = input.row(i);
    const float* const gradients = gradient.row(i);
    Floats plain(0);
    Floats times_input(0);
    in_vectors(size, [&](std::int64_t first, auto count) {
      const auto load = [&](const float* values) { return Floats::loadu(values + first, count); };
      const Floats g = load(gradients);
      const Floats weighted = g * (load(inputs) - centre) * factor;
      plain = Floats::set(plain, at::vec::fmadd(g, load(weight), plain), count);
      times_input = Floats::set(times_input, at::vec::fmadd(weighted, load(weight), times_input), count);
      (load(of_weight) + weighted).store(of_weight + first, count);
      (load(of_bias) + g).store(of_bias + first, count);
    });
    const Floats shift(sum_of(plain) * share);
    const Floats slope(sum_of(times_input) * share * scale[i]);
    const auto of_input = [&](Floats g, Floats x, Floats w) {
      return at::vec::fnmadd(x - centre, slope, at::vec::fmsub(g, w, shift)) * factor;
    };
    map(size, result.row(i), of_input, gradients, inputs, weight);
  }
}

}  // namespace fulmen::detail::CPU_CAPABILITY
