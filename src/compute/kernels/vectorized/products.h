#pragma once

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

/// Writes `height` rows of `width`. Each round interleaves the rows of the upper half with those of the
/// lower.
[[gnu::always_inline]] inline void transpose_square(const float* from, std::int64_t from_stride, float* to,
                                                    std::int64_t to_stride, auto height, auto width) {
  std::array<Floats, lanes> rows;
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) {
    __builtin_prefetch(from + (i * from_stride) + 48, 0, 2);  // No hardware follows so many rows.
    rows[i] = i < width ? Floats::loadu(from + (i * from_stride), height) : Floats(0);
  }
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

/// It takes any strides, if one of those of `to` is 1.
[[gnu::flatten]] inline void copy(Matrix to, Matrix from) {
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
      __builtin_prefetch(from.row(i + 16) + first, 0, 2);  // The next band of a panel.
      (from.column_stride == 1 ? Floats::loadu(source + first, count) : Floats(*source))
          .store(target + first, count);
    });
  }
}

/// A tile of sums and one row of a panel fill the registers: 32 in AVX-512, and 16 in AVX2.
inline constexpr int tile_rows = 6;
inline constexpr int tile_vectors = lanes / 4;
inline constexpr int panel_columns = tile_vectors * lanes;

template <int rows, int vectors>
[[gnu::flatten, gnu::noinline]] void multiply_tile(const Matrix& result, const Matrix& start, const Matrix& a,
                                                   const float* b, std::int64_t b_stride) {
  std::array<std::array<Floats, vectors>, rows> sums;
#pragma GCC unroll 6
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (std::int64_t v = 0; v < vectors; ++v) {
      sums[i][v] = Floats(0);
      __builtin_prefetch(result.row(i) + (v * lanes));
    }
  }
  const std::int64_t ahead = tile_rows * a.row_stride;
  const float* upper = a.data;
  const float* lower = a.row(3);  // With two pointers, each row's place is a plain address.
  const std::int64_t a_stride = a.row_stride;
  for (std::int64_t left_over = a.columns; left_over > 0; left_over -= 16) {
    // The next tile's part of `a` is on its way while this one is multiplied.
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) __builtin_prefetch(upper + ahead + (i * a_stride), 0, 2);
    const float* const end = upper + (left_over < 16 ? left_over : 16);
    // Unrolled, its loads would be moved up, and push the sums out of the registers.
#pragma GCC unroll 1
    for (; upper != end; ++upper, ++lower, b += b_stride) {
      std::array<Floats, vectors> right;
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < vectors; ++v) right[v] = Floats::loadu(b + (v * lanes));
#pragma GCC unroll 6
      for (int i = 0; i < rows; ++i) {
        const Floats left(i < 3 ? upper[i * a_stride] : lower[(i - 3) * a_stride]);
#pragma GCC unroll 4
        for (int v = 0; v < vectors; ++v) sums[i][v] = at::vec::fmadd(left, right[v], sums[i][v]);
      }
    }
  }
  const Matrix to = result;  // The stores cannot change a copy.
  const Matrix from = start;
  const auto finish = [&](auto last_count) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < vectors; ++v) {
        const int count = v + 1 < vectors ? lanes : last_count;
        const Floats sum =
            from.data != nullptr ? sums[i][v] + Floats::loadu(from.row(i) + (v * lanes), count) : sums[i][v];
        sum.store(to.row(i) + (v * lanes), count);
      }
    }
  };
  const int last = static_cast<int>(to.columns) - ((vectors - 1) * lanes);
  last == lanes ? finish(std::integral_constant<int, lanes>()) : finish(last);
}

/// Takes the tile that has the size of `result`.
template <int rows = tile_rows, int vectors = tile_vectors>
[[gnu::always_inline]] inline void multiply_any_tile(const Matrix& result, const Matrix& start,
                                                     const Matrix& a, const float* b, std::int64_t b_stride) {
  if constexpr (rows > 1 && vectors == tile_vectors) {
    if (result.rows < rows) {
      multiply_any_tile<rows - 1, vectors>(result, start, a, b, b_stride);
      return;
    }
  }
  if constexpr (vectors > 1) {
    if (result.columns <= std::int64_t{vectors - 1} * lanes) {
      multiply_any_tile<rows, vectors - 1>(result, start, a, b, b_stride);
      return;
    }
  }
  multiply_tile<rows, vectors>(result, start, a, b, b_stride);
}

/// Sets `result` to `a` times `b`, plus `start` if that has data. A few rows of `a` stay
/// in the first cache, while `b` streams from the second.
inline void multiply(const Matrix& result, const Matrix& start, const Matrix& a, const Panels& b) {
  for (std::int64_t top = 0; top < result.rows; top += tile_rows) {
    const Matrix strip = a.block(top, 0, tile_rows, a.columns);
    const float* panel = b.data;
    for (std::int64_t left = 0; left < result.columns; left += panel_columns, panel += b.panel_stride) {
      multiply_any_tile(result.block(top, left, tile_rows, panel_columns),
                        start.data != nullptr ? start.block(top, left, tile_rows, panel_columns) : start,
                        strip, panel, b.row_stride);
    }
  }
}

}  // namespace fulmen::detail::CPU_CAPABILITY
