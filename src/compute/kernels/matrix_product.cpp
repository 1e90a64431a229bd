#include "compute/kernels/matrix_product.h"

#include <algorithm>
#include <array>

#include <ATen/CPUFunctions.h>
#include <ATen/native/CPUBlas.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include "compute/kernels/kernel_choice.h"
#include "compute/kernels/parallel.h"
#include "compute/kernels/vector_kernels.h"

// oneDNN's `brgemm` multiplies row-major blocks that fit the cache. This file only cuts a product into those.
namespace fulmen::detail {
namespace {

constexpr std::int64_t tile_rows = 256;
constexpr std::int64_t tile_columns = 512;
constexpr std::int64_t tile_depth = 512;
/// The columns that the kernel holds in registers.
constexpr std::int64_t panel_columns = 64;
/// A padded tile's height and depth are multiples of this.
constexpr std::int64_t standard_side = 32;

struct alignas(64) TileMemory {
  std::array<float, tile_rows * tile_depth> a;
  std::array<float, tile_depth * panel_columns> b;
  std::array<float, tile_rows * tile_columns> result;
};

std::int64_t round_up(std::int64_t number, std::int64_t unit) {
  return at::divup(number, unit) * unit;
}

/// The size of `count` equal parts of `whole`, as a multiple of `unit`.
std::int64_t part_size(std::int64_t whole, std::int64_t count, std::int64_t unit) {
  return round_up(at::divup(whole, count), unit);
}

/// oneDNN generates 23 KB of code for each shape of a tile, and LibTorch keeps it for as long as the thread
/// lives. So only the first shapes get code of their own, and the others are padded to a few standard ones.
bool gets_own_code(const Matrix& result, const Matrix& a, const Matrix& b) {
  constexpr std::size_t most_shapes = 256;
  thread_local ska::flat_hash_set<std::size_t> shapes;
  const std::size_t shape =
      c10::get_hash(a.rows, a.columns, b.columns, result.row_stride, a.row_stride, b.row_stride);
  if (shapes.size() < most_shapes) shapes.insert(shape);
  return shapes.count(shape) > 0;
}
bool is_usable_in_place(const Matrix& matrix) {
  return matrix.column_stride == 1 && matrix.row_stride >= matrix.columns &&
         (matrix.row_stride <= panel_columns || (matrix.row_stride % 16 == 0 && matrix.row_stride <= 4096));
}

Matrix like(const Matrix& matrix, float* memory) {
  return {memory, matrix.rows, matrix.columns, round_up(matrix.columns, 16)};
}

Matrix packed(const Matrix& matrix, float* memory) {
  vectorized::copy(like(matrix, memory), matrix);
  return like(matrix, memory);
}

/// A copy with a standard size, filled up with `zero`.
Matrix padded(const Matrix& matrix, float* memory, std::int64_t column_unit, float zero) {
  const std::int64_t columns = round_up(matrix.columns, column_unit);
  const Matrix copy{memory, round_up(matrix.rows, standard_side), columns, columns};
  vectorized::copy(copy.block(0, 0, matrix.rows, matrix.columns), matrix);
  const auto fill = [&](const Matrix& part) {
    vectorized::copy(part, {&zero, part.rows, part.columns, 0, 0});
  };
  fill(copy.block(0, matrix.columns, matrix.rows, columns));
  fill(copy.block(matrix.rows, 0, copy.rows, columns));
  return copy;
}

void multiply_tile(const Matrix& result, const Matrix& start, const Matrix& a, const Matrix& b) {
  thread_local const auto memory = std::make_unique<TileMemory>();
  // Padding changes no bit, as the kernel adds each element's terms in order, and the new terms are all -0.
  const bool pads = !gets_own_code(result, a, b);
  Matrix sum = !pads && is_usable_in_place(result) ? result : like(result, memory->result.data());
  if (pads) sum.row_stride = tile_columns;
  if (start.data != nullptr && start.data != sum.data) vectorized::copy(sum, start);
  const std::int64_t depth = part_size(a.columns, at::divup(a.columns, tile_depth), 16);
  for (std::int64_t k = 0; k < a.columns; k += depth) {
    Matrix left = a.block(0, k, a.rows, depth);
    if (pads) left = padded(left, memory->a.data(), standard_side, -0.0F);
    if (!is_usable_in_place(left)) left = packed(left, memory->a.data());
    for (std::int64_t column = 0; column < b.columns; column += panel_columns) {
      Matrix right = b.block(k, column, depth, panel_columns);
      if (pads) right = padded(right, memory->b.data(), 16, 0.0F);
      // Rows that are far apart crowd each other out of the cache, which matters if they are read often.
      const bool crowded = a.rows >= tile_rows / 2 && right.row_stride > panel_columns;
      if (crowded || !is_usable_in_place(right)) right = packed(right, memory->b.data());
      at::native::cpublas::brgemm(left.rows, right.columns, right.rows, left.row_stride, right.row_stride,
                                  sum.row_stride, k > 0 || start.data != nullptr, left.data, right.data,
                                  sum.data + column);
    }
  }
  if (sum.data != result.data) vectorized::copy(result, sum);
}

/// A product's time, counted in elements transposed. The kernel does about 12 multiply-adds in the time of
/// one.
std::int64_t cost_of(const Matrix& result, const Matrix& a, const Matrix& b) {
  std::int64_t cost = result.rows * round_up(result.columns, 16) * a.columns / 12;
  for (const Matrix* matrix : {&result, &a, &b})
    cost += matrix->column_stride == 1 ? 0 : matrix->rows * matrix->columns;
  return cost;
}

at::Tensor tensor_of(const Matrix& matrix) {
  return at::from_blob(matrix.data, {matrix.rows, matrix.columns}, {matrix.row_stride, matrix.column_stride});
}

}  // namespace

bool prefers_onednn(std::int64_t rows, std::int64_t columns, std::int64_t depth) {
  // With a short side, the copies cost more than the kernel gains. More threads have not been measured.
  const int threads = at::get_num_threads();
  return chosen_kernels.tuned_products && threads <= 2 &&
         std::min({rows, columns, depth}) >= (threads == 1 ? 32 : 64);
}

void multiply_with_onednn(Matrix result, Matrix start, Matrix a, Matrix b) {
  if (cost_of(result.t(), b.t(), a.t()) < cost_of(result, a, b)) {
    result = result.t();
    start = start.t();
    std::tie(a, b) = std::tuple(b.t(), a.t());
  }
  const std::int64_t work = result.rows * result.columns * a.columns;
  const std::int64_t threads = std::clamp<std::int64_t>(work / work_of_a_thread, 1, at::get_num_threads());
  std::int64_t down = at::divup(result.rows, tile_rows);
  std::int64_t across = at::divup(result.columns, tile_columns);
  std::int64_t& along_longer_side = result.rows >= result.columns ? down : across;
  if (down * across % threads != 0) along_longer_side = round_up(along_longer_side, threads);
  const std::int64_t height = part_size(result.rows, down, 1);
  const std::int64_t width = part_size(result.columns, across, panel_columns);
  across = at::divup(result.columns, width);

  in_parallel(at::divup(result.rows, height) * across, height * width * a.columns,
              [&](std::int64_t first, std::int64_t end) {
                for (std::int64_t tile = first; tile < end; ++tile) {
                  const std::int64_t top = tile / across * height;
                  const std::int64_t left = tile % across * width;
                  multiply_tile(result.block(top, left, height, width),
                                start.data != nullptr ? start.block(top, left, height, width) : start,
                                a.block(top, 0, height, a.columns), b.block(0, left, b.rows, width));
                }
              });
}

void multiply(const Matrix& result, const Matrix& start, const Matrix& a, const Matrix& b) {
  // For a small product, LibTorch's call would take longer than the arithmetic.
  const bool is_small =
      chosen_kernels.tuned_products && result.rows * result.columns * a.columns <= work_of_a_thread / 2;
  if (is_small || prefers_onednn(result.rows, result.columns, a.columns)) {
    multiply_with_onednn(result, start, a, b);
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
