// This file alone is compiled for AVX-512. It must instantiate nothing that other files may link to, so it
// includes little.
#include "compute/kernels/vector_kernels.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace fulmen::detail::vectorized {
namespace {

using Floats = at::vec::Vectorized<float>;
constexpr int lanes = Floats::size();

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

/// Writes `height` rows of `width`. Each round interleaves the rows of the upper half with those of the
/// lower.
[[gnu::always_inline]] inline void transpose_square(const float* from, std::int64_t from_stride, float* to,
                                                    std::int64_t to_stride, auto height, auto width) {
  std::array<Floats, lanes> rows;
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i)
    rows[i] = i < width ? Floats::loadu(from + (i * from_stride), height) : Floats(0);
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    const std::array<Floats, lanes> before = rows;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < lanes / 2; ++i) {
      std::tie(rows[2 * i], rows[(2 * i) + 1]) = at::vec::interleave2(before[i], before[i + (lanes / 2)]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) {
    if (i < height) rows[i].store(to + (i * to_stride), width);
  }
}

/// LibTorch's fast exponential, which alone would lose a NaN.
Floats exp(const Floats& x) {
  return Floats::blendv(x.exp_u20(), x, x.isnan());
}

}  // namespace

[[gnu::flatten]] void copy(Matrix to, Matrix from) {
  if (to.column_stride != 1) {
    to = to.t();
    from = from.t();
  }
  if (from.column_stride > 1 && from.row_stride == 1) {
    in_vectors(to.rows, [&](std::int64_t top, auto height) {
      in_vectors(to.columns, [&](std::int64_t left, auto width) {
        transpose_square(from.t().row(left) + top, from.column_stride, to.row(top) + left, to.row_stride,
                         height, width);
      });
    });
    return;
  }
  for (std::int64_t i = 0; i < to.rows; ++i) {
    const float* source = from.row(i);
    float* target = to.row(i);
    if (from.column_stride > 1) {
      for (std::int64_t k = 0; k < to.columns; ++k) target[k] = source[k * from.column_stride];
      continue;
    }
    in_vectors(to.columns, [&](std::int64_t first, auto count) {
      (from.column_stride == 1 ? Floats::loadu(source + first, count) : Floats(*source))
          .store(target + first, count);
    });
  }
}

void sum_rows(float* sum, const Matrix& rows) {
  constexpr std::int64_t band =
      32;  // Summing in two levels keeps the rounding small, and the rows in the cache.
  for (std::int64_t top = 0; top < rows.rows; top += band) {
    const Matrix part = rows.block(top, 0, band, rows.columns);
    in_vectors(rows.columns, [&](std::int64_t first, auto count) {
      Floats total(0);
      for (std::int64_t i = 0; i < part.rows; ++i) total += Floats::loadu(part.row(i) + first, count);
      (top == 0 ? total : total + Floats::loadu(sum + first, count)).store(sum + first, count);
    });
  }
}

void relu(std::int64_t size, float* result, const float* input) {
  map(size, result, [](Floats x) { return at::vec::clamp_min(x, Floats(0)); }, input);
}

void relu_backward(std::int64_t size, float* result, const float* gradient, const float* output) {
  map(
      size, result, [](Floats g, Floats y) { return Floats::blendv(g, Floats(0), y <= Floats(0)); }, gradient,
      output);
}

[[gnu::flatten]] void tanh(std::int64_t size, float* result, const float* input) {
  const auto function = [](Floats x) {
    const Floats decay = (x.abs() * Floats(-2)).exp_u20();
    const Floats far = ((Floats(1) - decay) / (Floats(1) + decay)) | (x & Floats(-0.0F));
    // Near 0 that difference cancels, and Taylor's series takes over.
    Floats near(62.0F / 2835);
    for (const float term : {-17.0F / 315, 2.0F / 15, -1.0F / 3, 1.0F})
      near = at::vec::fmadd(near, x * x, Floats(term));
    return Floats::blendv(near * x, far, x.abs() >= Floats(0.3F));
  };
  map(size, result, function, input);
}

void tanh_backward(std::int64_t size, float* result, const float* gradient, const float* output) {
  map(
      size, result, [](Floats g, Floats y) { return g * at::vec::fnmadd(y, y, Floats(1)); }, gradient,
      output);
}

[[gnu::flatten]] void log_softmax(std::int64_t size, float* result, const float* input) {
  Floats greatest(-INFINITY);
  in_vectors(size, [&](std::int64_t first, auto count) {
    greatest =
        Floats::set(greatest, at::vec::clamp_min(Floats::loadu(input + first, count), greatest), count);
  });
  greatest =
      at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return at::vec::clamp_min(a, b); }, greatest);
  Floats sum(0);
  in_vectors(size, [&](std::int64_t first, auto count) {
    sum = Floats::set(sum, sum + exp(Floats::loadu(input + first, count) - greatest), count);
  });
  const Floats log_sum(logf(at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return a + b; }, sum)));
  map(size, result, [&](Floats x) { return x - greatest - log_sum; }, input);
}

[[gnu::flatten]] void scaled_exp(std::int64_t size, float* result, const float* input, float factor) {
  map(size, result, [factor](Floats x) { return exp(x) * Floats(factor); }, input);
}

[[gnu::flatten]] void max_pool(float* greatest, std::int64_t* where, const float* image,
                               std::int64_t channels, Windows down, Windows across, std::int64_t row) {
  const std::int64_t top = down.first(row);
  const std::int64_t bottom = down.end(row);
  for (std::int64_t column = 0, columns = across.count(); column < columns;
       ++column, greatest += channels, where += channels) {
    const std::int64_t left = across.first(column);
    const std::int64_t width = across.end(column) - left;
    in_vectors(channels, [&](std::int64_t first, auto count) {
      Floats best(-INFINITY);
      Floats best_place(static_cast<float>((top * across.extent) + left));
      for (std::int64_t y = top; y < bottom; ++y) {
        for (std::int64_t place = (y * across.extent) + left, end = place + width; place < end; ++place) {
          const Floats pixel = Floats::loadu(image + (place * channels) + first, count);
          const Floats wins = (pixel > best) | pixel.isnan();
          best = Floats::blendv(best, pixel, wins);
          best_place = Floats::blendv(best_place, Floats(static_cast<float>(place)), wins);
        }
      }
      best.store(greatest + first, count);
      at::vec::convert<std::int64_t, 2, float, 1>(best_place).store(where + first, count);
    });
  }
}

void adam(std::int64_t size, float* weight, float* mean, float* square, const float* gradient,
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

}  // namespace fulmen::detail::vectorized
