#pragma once

#include <cstdint>

namespace fulmen::detail {

/// A view of floats in memory, with any strides. It costs none of a tensor's bookkeeping.
struct Matrix {
  float* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t row_stride = 0;
  std::int64_t column_stride = 1;

  float* row(std::int64_t index) const { return data + (index * row_stride); }
  Matrix t() const { return {data, columns, rows, column_stride, row_stride}; }

  /// The part that starts there, and has that size or as much of it as there is.
  Matrix block(std::int64_t top, std::int64_t left, std::int64_t height, std::int64_t width) const {
    return {row(top) + (left * column_stride), height < rows - top ? height : rows - top,
            width < columns - left ? width : columns - left, row_stride, column_stride};
  }
};

}  // namespace fulmen::detail
