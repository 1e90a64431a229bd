#pragma once

#include "compute/kernels/vectorized/lanes.h"

namespace fulmen::detail::CPU_CAPABILITY {

/// A block of `patches` starts at (`top`, `left`), and has the size of `block`. Each line of a window is a
/// run of adjacent values in the image, so the windows side by side make a matrix there. This calls
/// `inside(in_block, in_image)` for each such matrix, and `outside(in_block)` for what lies in the padding.
template <class Inside, class Outside>
[[gnu::always_inline]] inline void for_each_run(const Matrix block, const Patches patches, std::int64_t top,
                                                std::int64_t left, const Inside& inside,
                                                const Outside& outside) {
  const auto [images, channels, down, across] = patches;
  const std::int64_t run = across.size * channels;
  const std::int64_t line_size = across.extent * channels;
  const std::int64_t height = down.count();
  const std::int64_t width = across.count();
  // The windows from this one on reach over the right edge.
  const std::int64_t spare = across.extent + across.padding - across.size;
  const std::int64_t whole_end = spare < 0 ? 0 : (spare / across.stride) + 1;
  for (std::int64_t column = 0, size = 0; column < block.columns; column += size) {
    const std::int64_t tap = (left + column) / run;
    const std::int64_t offset = (left + column) % run;
    size = run - offset < block.columns - column ? run - offset : block.columns - column;
    std::int64_t image = top / width / height;
    std::int64_t y = top / width % height;
    std::int64_t x = top % width;
    for (std::int64_t i = 0; i < block.rows;) {
      const std::int64_t image_row = down.start(y) + tap;
      const bool are_whole = across.start(x) >= 0 && x < whole_end;
      const Matrix part = block.block(i, column, are_whole ? whole_end - x : 1, size);
      const std::int64_t start = (across.start(x) * channels) + offset;
      const std::int64_t first = start < 0 ? -start : 0;
      const std::int64_t end = line_size - start < size ? line_size - start : size;
      if (image_row < 0 || image_row >= down.extent || first >= end) {
        outside(part);
      } else {
        if (first > 0) outside(part.block(0, 0, 1, first));
        inside(part.block(0, first, part.rows, end - first),
               Matrix{images + ((((image * down.extent) + image_row) * line_size) + start + first), part.rows,
                      end - first, across.stride * channels});
        if (end < size) outside(part.block(0, end, 1, size));
      }
      i += part.rows;
      x += part.rows;
      if (x < width) continue;
      x = 0;
      if (++y < height) continue;
      y = 0;
      ++image;
    }
  }
}

/// Sets each vector of `to` to `value(row, first, count)`. A matrix of patches is narrow, so it goes down
/// first.
template <class Value>
[[gnu::always_inline]] inline void fill_downwards(const Matrix to, const Value& value) {
  in_vectors(to.columns, [&](std::int64_t first, auto count) __attribute__((always_inline)) {
    for (std::int64_t i = 0; i < to.rows; ++i) value(i, first, count).store(to.row(i) + first, count);
  });
}

[[gnu::flatten]] inline void read_patches(const Matrix& to, const Patches& patches, std::int64_t top,
                                          std::int64_t left) {
  const auto read = [](const Matrix part, const Matrix image) __attribute__((always_inline)) {
    fill_downwards(part, [&](std::int64_t i, std::int64_t first, auto count) {
      return Floats::loadu(image.row(i) + first, count);
    });
  };
  for_each_run(to, patches, top, left, read,
               [](const Matrix part) { fill_downwards(part, [](auto...) { return Floats(0); }); });
}

/// Adds whole rows of patches to the pixels that they come from.
[[gnu::flatten]] inline void add_patches(const Matrix& from, const Patches& patches, std::int64_t top) {
  const auto add = [](const Matrix part, const Matrix image) {
    for (std::int64_t i = 0; i < part.rows; ++i)
      map(part.columns, image.row(i), [](Floats x, Floats y) { return x + y; }, image.row(i), part.row(i));
  };
  for_each_run(from, patches, top, 0, add, [](const Matrix& /*part*/) {});
}

/// For one `line` of windows, counted through all images, calls `work(place, channel, count, taps)` for each
/// vector of its results. `taps(visit)` calls `visit(in_images, in_weight)` with the places of each of its
/// terms.
template <class Work>
[[gnu::always_inline]] inline void for_each_depthwise_result(const Patches patches, std::int64_t line,
                                                             const Work& work) {
  const std::int64_t channels = patches.channels;
  const Windows down = patches.down;
  const Windows across = patches.across;
  const std::int64_t row = line % down.count();
  const std::int64_t image_top = (line / down.count() * down.extent) + down.first(row);
  const std::int64_t weight_top = down.first(row) - down.start(row);
  const std::int64_t height = down.end(row) - down.first(row);
  for (std::int64_t column = 0, columns = across.count(); column < columns; ++column) {
    const std::int64_t left = across.first(column);
    const std::int64_t width = across.end(column) - left;
    const std::int64_t in_images = ((image_top * across.extent) + left) * channels;
    const std::int64_t in_weight = ((weight_top * across.size) + left - across.start(column)) * channels;
    const auto of_window = [&](auto window_height, auto window_width) {
      in_vectors(channels, [&](std::int64_t first, auto count) {
        work((((line * columns) + column) * channels) + first, first, count, [&](const auto& visit) {
          for (std::int64_t y = 0; y < window_height; ++y) {
            for (std::int64_t x = 0; x < window_width; ++x) {
              visit(in_images + (((y * across.extent) + x) * channels) + first,
                    in_weight + (((y * across.size) + x) * channels) + first);
            }
          }
        });
      });
    };
    constexpr std::integral_constant<int, 3> usual;  // Its loops unroll.
    height == usual&& width == usual ? of_window(usual, usual) : of_window(height, width);
  }
}

/// A convolution of each channel by itself. `weight` has its channels last.
[[gnu::flatten]] inline void depthwise(float* result, const Patches& patches, const float* weight,
                                       const float* bias, std::int64_t line) {
  const float* const images = patches.images;
  for_each_depthwise_result(
      patches, line, [&](std::int64_t place, std::int64_t channel, auto count, const auto& taps) {
        Floats sum = bias != nullptr ? Floats::loadu(bias + channel, count) : Floats(0);
        taps([&](std::int64_t pixel, std::int64_t tap) {
          sum = at::vec::fmadd(Floats::loadu(images + pixel, count), Floats::loadu(weight + tap, count), sum);
        });
        sum.store(result + place, count);
      });
}

/// It adds to both gradients.
[[gnu::flatten]] inline void depthwise_backward(float* of_images, float* of_weight, const float* gradient,
                                                const Patches& patches, const float* weight,
                                                std::int64_t line) {
  const float* const images = patches.images;
  for_each_depthwise_result(
      patches, line, [&](std::int64_t place, std::int64_t /*channel*/, auto count, const auto& taps) {
        const Floats g = Floats::loadu(gradient + place, count);
        const auto add = [&](float* sum, const float* factor) {
          at::vec::fmadd(g, Floats::loadu(factor, count), Floats::loadu(sum, count)).store(sum, count);
        };
        taps([&](std::int64_t pixel, std::int64_t tap) {
          add(of_images + pixel, weight + tap);
          add(of_weight + tap, images + pixel);
        });
      });
}

/// For one `row` of windows on an image: each one's greatest pixels, and their places. A NaN beats all.
[[gnu::flatten]] inline void max_pool(float* greatest, std::int64_t* where, const float* image,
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

}  // namespace fulmen::detail::CPU_CAPABILITY
