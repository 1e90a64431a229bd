#pragma once

#include <c10/util/FunctionRef.h>

#include "compute/kernels/matrix.h"

namespace fulmen::detail {

/// One side of a product. It is a matrix in memory, or one that is made block by block, as an image's patches
/// are.
struct Factor {
  /// Fills `to` with the block that starts at that row and column.
  using Read = c10::function_ref<void(const Matrix& to, std::int64_t top, std::int64_t left)>;

  Factor(const Matrix& in_memory) : matrix(in_memory) {}  // NOLINT(*-explicit-constructor)
  Factor(std::int64_t rows, std::int64_t columns, Read how) : matrix{nullptr, rows, columns}, read(how) {}

  Matrix matrix;
  Read read;
};

/// Whether this thread may use Fulmen's product, and that is faster than LibTorch's at this size. It never
/// depends on a timing, so a resumed run chooses alike.
bool prefers_own_product(std::int64_t rows, std::int64_t columns, std::int64_t depth);

/// Sets `result` to `start` plus `a` times `b`. None may be empty. `start` may be `result` itself, or have no
/// data. One of the strides of `result` must be 1.
void own_product(Matrix result, Matrix start, Factor a, Factor b);

/// The same with the faster kernels.
void multiply(const Matrix& result, const Matrix& start, const Matrix& a, const Matrix& b);

}  // namespace fulmen::detail
