#pragma once

#include <optional>

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>

#include "compute/kernels/parallel.h"
#include "compute/kernels/vector_kernels.h"

// Tensors as the kernels see them.
namespace fulmen::detail {

inline constexpr auto channels_last = at::MemoryFormat::ChannelsLast;

inline bool has_floats(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.numel() > 0;
}

inline bool has_channels_last(const at::Tensor& images) {
  return images.dim() == 4 && images.size(1) > 1 && images.suggest_memory_format() == channels_last &&
         images.is_contiguous(channels_last);
}

inline bool is_vector(const at::Tensor& tensor, std::int64_t size) {
  return has_floats(tensor) && tensor.sizes().equals({size}) && tensor.is_contiguous();
}

inline bool is_absent_or_vector(const std::optional<at::Tensor>& tensor, std::int64_t size) {
  return !tensor || !tensor->defined() || is_vector(*tensor, size);
}

inline at::Tensor empty_floats(at::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, at::kFloat);
}

inline at::Tensor empty_images(at::IntArrayRef sizes) {
  return at::detail::empty_cpu(sizes, at::kFloat, /*pin_memory=*/false, channels_last);
}

/// For reading any tensor, and for writing to a new one. `data_ptr` would end the sharing of memory that is
/// copied on write.
inline float* floats_of(const at::Tensor& tensor) {
  return const_cast<float*>(tensor.const_data_ptr<float>());
}

inline float* floats_or_null(const std::optional<at::Tensor>& tensor) {
  return tensor && tensor->defined() ? floats_of(*tensor) : nullptr;
}

/// The last two dimensions.
inline Matrix matrix_of(const at::Tensor& tensor) {
  return {floats_of(tensor), tensor.size(-2), tensor.size(-1), tensor.stride(-2), tensor.stride(-1)};
}

/// A contiguous tensor, with all dimensions but the last as one.
inline Matrix rows_of(const at::Tensor& tensor) {
  return {floats_of(tensor), tensor.numel() / tensor.size(-1), tensor.size(-1), tensor.size(-1)};
}

/// Images whose channels are last, with a row for each pixel.
inline Matrix pixels_of(const at::Tensor& images) {
  return {floats_of(images), images.numel() / images.size(1), images.size(1), images.size(1)};
}

/// A matrix's rows, in parts for the threads. A part is short enough to be summed in float32.
struct RowParts {
  explicit RowParts(const Matrix& whole, std::int64_t most_rows = 1024)
      : size(std::clamp(at::divup(whole.rows, usable_threads()), std::min<std::int64_t>(32, most_rows),
                        most_rows)),
        count(at::divup(whole.rows, size)),
        columns(whole.columns) {}

  Matrix of(const Matrix& matrix, std::int64_t part) const {
    return matrix.block(part * size, 0, size, matrix.columns);
  }

  template <class Work>
  void for_each(const Work& work) const {
    in_parallel(count, size * columns * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t part = first; part < end; ++part) work(part);
    });
  }

  std::int64_t size, count, columns;
};

inline at::Tensor sum_of_rows(const Matrix& rows) {
  const RowParts parts(rows);
  at::Tensor sum = empty_floats({rows.columns});
  if (parts.count == 1) {
    vectorized().sum_rows(floats_of(sum), rows);
    return sum;
  }
  const at::Tensor of_each = empty_floats({parts.count, rows.columns});
  parts.for_each(
      [&](std::int64_t part) { vectorized().sum_rows(matrix_of(of_each).row(part), parts.of(rows, part)); });
  vectorized().sum_rows(floats_of(sum), matrix_of(of_each));
  return sum;
}

}  // namespace fulmen::detail
