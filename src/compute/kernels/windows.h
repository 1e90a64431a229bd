#pragma once

#include <cstdint>

namespace fulmen::detail {

/// The windows of a pooling or a convolution, along an image's height or width.
struct Windows {
  std::int64_t extent, size, stride, padding;

  bool is_valid() const {
    return size > 0 && stride > 0 && padding >= 0 && 2 * padding <= size && size <= extent;
  }
  std::int64_t count() const { return ((extent + (2 * padding) - size) / stride) + 1; }

  /// Where a window starts and ends, without the padding.
  std::int64_t first(std::int64_t window) const {
    return window * stride > padding ? (window * stride) - padding : 0;
  }
  std::int64_t end(std::int64_t window) const {
    const std::int64_t padded = (window * stride) - padding + size;
    return padded < extent ? padded : extent;
  }
};

}  // namespace fulmen::detail
