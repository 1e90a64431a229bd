#pragma once

#include "compute/kernels/vectorized/lanes.h"

// Winograd's transforms for 3 by 3 filters and 2 by 2 results. Each takes a tile's columns, and then its
// rows.
namespace fulmen::detail::CPU_CAPABILITY {

template <std::size_t size>
using Line = std::array<Floats, size>;

/// Of an image, of a filter, and of a result's gradient.
[[gnu::always_inline]] inline Line<4> widened(const Line<4>& x) {
  return {x[0] - x[2], x[1] + x[2], x[2] - x[1], x[1] - x[3]};
}
[[gnu::always_inline]] inline Line<4> widened(const Line<3>& x) {
  return {x[0], (x[0] + x[2] + x[1]) * Floats(0.5F), (x[0] + x[2] - x[1]) * Floats(0.5F), x[2]};
}
[[gnu::always_inline]] inline Line<4> widened(const Line<2>& x) {
  return {x[0], x[0] + x[1], x[0] - x[1], x[1].neg()};
}

/// To a result, or to a filter's gradient.
template <std::size_t side>
[[gnu::always_inline]] inline Line<side> narrowed(const Line<4>& x) {
  if constexpr (side == 2) {
    return {x[0] + x[1] + x[2], x[1] - x[2] - x[3]};
  } else {
    const Floats middle = (x[1] + x[2]) * Floats(0.5F);
    return {x[0] + middle, (x[1] - x[2]) * Floats(0.5F), middle + x[3]};
  }
}

/// Calls `work(in_planes, pixel, channel, count)` for each vector of each tile. `pixel(y, x)` is null outside
/// the image.
template <class Work>
[[gnu::always_inline]] inline void for_each_tile(const Planes planes, const Tiles tiles, std::int64_t first,
                                                 const Work& work) {
  for (std::int64_t i = 0; i < planes.tiles; ++i) {
    const std::int64_t line = (first + i) / tiles.across;
    const std::int64_t top = (2 * (line % tiles.down)) - tiles.top_padding;
    const std::int64_t left = (2 * ((first + i) % tiles.across)) - tiles.left_padding;
    const std::int64_t corner = (((line / tiles.down * tiles.height) + top) * tiles.width) + left;
    const auto visit = [&](auto is_inside) __attribute__((always_inline)) {
      in_vectors(tiles.channels, [&](std::int64_t channel, auto count) __attribute__((always_inline)) {
        const auto pixel = [&](std::int64_t y, std::int64_t x) {
          const bool is_there = is_inside || (top + y >= 0 && top + y < tiles.height && left + x >= 0 &&
                                              left + x < tiles.width);
          return is_there ? tiles.images + ((corner + (y * tiles.width) + x) * tiles.channels) + channel
                          : nullptr;
        };
        work(planes.data + (i * tiles.channels) + channel, pixel, channel, count);
      });
    };
    const bool is_inside = top >= 0 && left >= 0 && top + 4 <= tiles.height && left + 4 <= tiles.width;
    is_inside ? visit(std::true_type()) : visit(std::false_type());
  }
}

/// From the tiles of that `side` that begin with the `first`.
template <int side>
[[gnu::flatten]] void to_planes(const Planes& planes, const Tiles& tiles, std::int64_t first) {
  const std::int64_t stride = planes.stride;
  const auto work = [stride](float* to, const auto& pixel, std::int64_t /*channel*/,
                             auto count) __attribute__((always_inline)) {
    std::array<Line<side>, 4> rows;
#pragma GCC unroll 4
    for (int x = 0; x < side; ++x) {
      Line<side> column;
#pragma GCC unroll 4
      for (int y = 0; y < side; ++y)
        column[y] = pixel(y, x) != nullptr ? Floats::loadu(pixel(y, x), count) : Floats(0);
      const Line<4> wide = widened(column);
#pragma GCC unroll 4
      for (int y = 0; y < 4; ++y) rows[y][x] = wide[y];
    }
#pragma GCC unroll 4
    for (int y = 0; y < 4; ++y) {
      const Line<4> wide = widened(rows[y]);
#pragma GCC unroll 4
      for (int x = 0; x < 4; ++x) wide[x].store(to + (((4 * y) + x) * stride), count);
    }
  };
  for_each_tile(planes, tiles, first, work);
}

/// `bias` may be null.
template <int side>
[[gnu::flatten]] void from_planes(const Planes& planes, const Tiles& tiles, std::int64_t first,
                                  const float* bias) {
  const std::int64_t stride = planes.stride;
  const auto work = [stride, bias](const float* from, const auto& pixel, std::int64_t channel,
                                   auto count) __attribute__((always_inline)) {
    std::array<Line<4>, side> rows;
#pragma GCC unroll 4
    for (int x = 0; x < 4; ++x) {
      Line<4> column;
#pragma GCC unroll 4
      for (int y = 0; y < 4; ++y) column[y] = Floats::loadu(from + (((4 * y) + x) * stride), count);
      const Line<side> narrow = narrowed<side>(column);
#pragma GCC unroll 4
      for (int y = 0; y < side; ++y) rows[y][x] = narrow[y];
    }
    const Floats shift = bias != nullptr ? Floats::loadu(bias + channel, count) : Floats(0);
#pragma GCC unroll 4
    for (int y = 0; y < side; ++y) {
      const Line<side> narrow = narrowed<side>(rows[y]);
#pragma GCC unroll 4
      for (int x = 0; x < side; ++x) {
        if (pixel(y, x) != nullptr) (narrow[x] + shift).store(pixel(y, x), count);
      }
    }
  };
  for_each_tile(planes, tiles, first, work);
}

}  // namespace fulmen::detail::CPU_CAPABILITY
