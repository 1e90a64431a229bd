#pragma once

#include <cstdint>

namespace fulmen::detail {

/// The windows of a pooling or a convolution, along an image's height or width.
struct Windows {
  std::int64_t extent, size, stride, padding;

  bool is_valid() const {
    return size > 0 && stride > 0 && padding >= 0 && 2 * padding <= size && size <= extent + (2 * padding);
  }
  std::int64_t count() const { return ((extent + (2 * padding) - size) / stride) + 1; }

  /// It is negative in the padding.
  std::int64_t start(std::int64_t window) const { return (window * stride) - padding; }
  /// Where a window starts and ends, without the padding.
  std::int64_t first(std::int64_t window) const { return start(window) > 0 ? start(window) : 0; }
  std::int64_t end(std::int64_t window) const {
    return start(window) + size < extent ? start(window) + size : extent;
  }
};

}  // namespace fulmen::detail
