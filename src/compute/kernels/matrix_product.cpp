// Cuts a product into parts for the threads, and those into blocks that fit the caches. The innermost loop
// reads the left side where it lies, unless that is transposed.
#include "compute/kernels/matrix_product.h"

#include <algorithm>
#include <array>

#include <ATen/CPUFunctions.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t block_depth = 384;
/// The floats of the right side that are packed at once. They take half of the second cache, which has 1 MB
/// or more on processors with AVX-512, and often half of that on others.
constexpr std::int64_t packed_floats_per_lane = 8192;
/// How much of the left side is copied at once, if it is not in memory, and if it is transposed.
constexpr std::int64_t read_floats = 4096;
constexpr std::int64_t transposed_rows = 48;

struct alignas(64) BlockMemory {
  std::array<float, transposed_rows*(block_depth + 16)> a;
  std::array<float, packed_floats_per_lane * 16> b;
};

std::int64_t round_up(std::int64_t number, std::int64_t unit) {
  return at::divup(number, unit) * unit;
}

/// The size of the fewest equal parts of `whole` that are at most `most`, as a multiple of `unit`.
std::int64_t part_size(std::int64_t whole, std::int64_t most, std::int64_t unit) {
  return round_up(at::divup(whole, at::divup(whole, most / unit * unit)), unit);
}

Matrix block_of(const Matrix& matrix, std::int64_t top, std::int64_t left, const Matrix& size) {
  return matrix.data != nullptr ? matrix.block(top, left, size.rows, size.columns) : matrix;
}

void read_block(const Matrix& to, const Factor& from, std::int64_t top, std::int64_t left) {
  from.read ? from.read(to, top, left) : vectorized().copy(to, block_of(from.matrix, top, left, to));
}

/// `b`'s block at (`top`, `left`), for a left side of that many `rows`.
Panels panels_of(const Factor& b, std::int64_t top, std::int64_t left, std::int64_t depth, std::int64_t width,
                 std::int64_t rows, float* memory) {
  const VectorKernels& kernels = vectorized();
  const Matrix& whole = b.matrix;
  // Rows that are far apart crowd each other out of the cache, which matters if they are read often.
  if (!b.read && whole.column_stride == 1 && width % kernels.lanes == 0 &&
      (whole.row_stride <= kernels.panel_columns || (rows <= 64 && whole.row_stride <= 256))) {
    return {whole.row(top) + left, whole.row_stride, kernels.panel_columns};
  }
  const std::int64_t stride = std::min(kernels.panel_columns, round_up(width, kernels.lanes));
  // A matrix of rows is packed in bands, so that its memory is read in order.
  const std::int64_t rows_band = b.read ? 64 : 16;
  const std::int64_t band = whole.column_stride == 1 ? rows_band : depth;
  for (std::int64_t k = 0; k < depth; k += band) {
    for (std::int64_t column = 0; column < width; column += stride) {
      const Matrix to{memory + (column * depth) + (k * stride), std::min(band, depth - k),
                      std::min(stride, width - column), stride};
      read_block(to, b, top + k, left + column);
    }
  }
  return {memory, stride, stride * depth};
}

/// A thread's part of a product: the `result` that lies at (`top`, `left`), over the terms from `first` to
/// `end`.
struct Part {
  Matrix result, start;
  std::int64_t top, left, first, end;
};

void multiply_part(const Part& part, const Factor& a, const Factor& b) {
  thread_local const auto memory = std::make_unique<BlockMemory>();
  const VectorKernels& kernels = vectorized();
  const Matrix& result = part.result;
  const std::int64_t most_depth = part_size(part.end - part.first, block_depth, 16);
  const std::int64_t most_width =
      part_size(result.columns, packed_floats_per_lane * kernels.lanes / most_depth, kernels.panel_columns);
  const bool is_in_place = !a.read && a.matrix.column_stride == 1;
  // An odd number of cache lines spreads the rows over the cache.
  const std::int64_t stride = most_depth | 16;
  const std::int64_t at_once =
      a.read ? 12 * std::max<std::int64_t>(1, read_floats / stride / 12) : transposed_rows;
  const std::int64_t height = is_in_place ? result.rows : at_once;
  for (std::int64_t column = 0; column < result.columns; column += most_width) {
    const std::int64_t width = std::min(most_width, result.columns - column);
    for (std::int64_t k = part.first; k < part.end; k += most_depth) {
      const std::int64_t depth = std::min(most_depth, part.end - k);
      const Panels right = panels_of(b, k, part.left + column, depth, width, result.rows, memory->b.data());
      for (std::int64_t row = 0; row < result.rows; row += height) {
        const Matrix sum = result.block(row, column, height, width);
        Matrix left{memory->a.data(), sum.rows, depth, stride};
        if (is_in_place) {
          left = block_of(a.matrix, part.top + row, k, left);
        } else {
          read_block(left, a, part.top + row, k);
        }
        kernels.multiply(sum, k > part.first ? sum : block_of(part.start, row, column, sum), left, right);
      }
    }
  }
}

/// In how many parts to cut the rows, the columns and the depth. Each factor of the number of threads cuts
/// the longest side. The depth counts for less, as its parts must be added up.
std::array<std::int64_t, 3> cuts_for(const Matrix& result, std::int64_t depth) {
  std::int64_t threads =
      std::clamp<std::int64_t>(result.rows * result.columns * depth / work_of_a_thread, 1, usable_threads());
  std::array<std::int64_t, 3> cuts = {1, 1, 1};
  for (std::int64_t factor = 2; threads > 1; ++factor) {
    for (; threads % factor == 0; threads /= factor) {
      const std::array sides = {result.rows / cuts[0], result.columns / cuts[1], depth / cuts[2] / 4};
      cuts.at(std::ranges::max_element(sides) - sides.begin()) *= factor;
    }
  }
  return cuts;
}

/// The elements of a row must be adjacent in `result` and `start`.
void multiply_in_parts(const Matrix& result, const Matrix& start, const Factor& a, const Factor& b) {
  const std::int64_t whole_depth = a.matrix.columns;
  const std::array cuts = cuts_for(result, whole_depth);
  const std::int64_t height = at::divup(result.rows, cuts[0]);
  const std::int64_t width = round_up(at::divup(result.columns, cuts[1]), vectorized().lanes);
  const std::int64_t depth = at::divup(whole_depth, cuts[2]);
  const std::int64_t across = at::divup(result.columns, width);
  const std::int64_t tiles = at::divup(result.rows, height) * across;
  const std::int64_t layers = at::divup(whole_depth, depth);
  const at::Tensor further =
      layers > 1 ? empty_floats({layers - 1, result.rows, result.columns}) : at::Tensor();
  const auto layer = [&](std::int64_t index) {
    return index == 0 ? result
                      : rows_of(further).block((index - 1) * result.rows, 0, result.rows, result.columns);
  };
  in_parallel(tiles * layers, height * width * depth, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t i = first; i < end; ++i) {
      const std::int64_t top = i % tiles / across * height;
      const std::int64_t left = i % across * width;
      const std::int64_t k = i / tiles * depth;
      const Matrix own = layer(i / tiles).block(top, left, height, width);
      multiply_part({own, k == 0 ? block_of(start, top, left, own) : Matrix(), top, left, k,
                     std::min(k + depth, whole_depth)},
                    a, b);
    }
  });
  if (layers == 1) return;
  in_parallel(result.rows, layers * result.columns * work_of_an_element,
              [&](std::int64_t first, std::int64_t end) {
                for (std::int64_t index = 1; index < layers; ++index) {
                  for (std::int64_t i = first; i < end; ++i)
                    vectorized().add(result.columns, result.row(i), result.row(i), layer(index).row(i));
                }
              });
}

/// A product's time, counted in elements transposed. The kernel does about 16 multiply-adds in the time of
/// one.
std::int64_t cost_of(const Matrix& result, const Matrix& a, const Matrix& b) {
  std::int64_t cost = result.rows * round_up(result.columns, 16) * b.rows / 16;
  if (result.column_stride != 1) cost += 2 * result.rows * result.columns;
  if (a.column_stride != 1) cost += a.rows * a.columns;
  return cost + (b.column_stride == 1 ? b.rows * b.columns / 2 : b.rows * b.columns);
}

at::Tensor tensor_of(const Matrix& matrix) {
  return at::from_blob(matrix.data, {matrix.rows, matrix.columns}, {matrix.row_stride, matrix.column_stride});
}

}  // namespace

bool prefers_own_product(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  // For a short side, MKL has loops that pack nothing. They use all of an Intel core, and half of an AMD one.
#ifdef __x86_64__
  const std::int64_t shortest = __builtin_cpu_is("intel") ? 64 : 32;
#else
  const std::int64_t shortest = 32;
#endif
  return chosen_kernels.tuned_kernels && std::min({rows, columns, depth}) >= shortest;
}

void own_product(Matrix result, Matrix start, Factor a, Factor b) {
  if (!a.read && !b.read &&
      cost_of(result.t(), b.matrix.t(), a.matrix.t()) < cost_of(result, a.matrix, b.matrix)) {
    result = result.t();
    start = start.t();
    std::tie(a, b) = std::tuple(b.matrix.t(), a.matrix.t());
  }
  const at::Tensor in_rows =
      result.column_stride == 1 ? at::Tensor() : empty_floats({result.rows, result.columns});
  const Matrix sum = in_rows.defined() ? matrix_of(in_rows) : result;
  if (start.data != nullptr && start.column_stride != 1) {
    vectorized().copy(sum, start);
    start = sum;
  }
  multiply_in_parts(sum, start, a, b);
  if (in_rows.defined()) vectorized().copy(result, sum);
}

void multiply(const Matrix& result, const Matrix& start, const Matrix& a, const Matrix& b) {
  // For a small product, LibTorch's call would take longer than the arithmetic.
  const bool is_small =
      chosen_kernels.tuned_kernels && result.rows * result.columns * a.columns <= work_of_a_thread / 2;
  if (is_small || prefers_own_product(result.rows, result.columns, a.columns)) {
    own_product(result, start, a, b);
    return;
  }
  at::Tensor out = tensor_of(result);
  if (start.data == nullptr) {
    at::cpu::mm_out(out, tensor_of(a), tensor_of(b));
  } else {
    at::cpu::addmm_out(out, start.data == result.data ? out : tensor_of(start), tensor_of(a), tensor_of(b));
  }
}

}  // namespace fulmen::detail
