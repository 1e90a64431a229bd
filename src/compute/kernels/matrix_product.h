#pragma once

#include "compute/kernels/matrix.h"

namespace fulmen::detail {

/// Whether this thread may use oneDNN's kernels for such a product, and they are faster than LibTorch's. It
/// never depends on a timing, so a resumed run chooses alike.
bool prefers_onednn(std::int64_t rows, std::int64_t columns, std::int64_t depth);

/// Sets `result` to `start` plus `a` times `b`. None may be empty. `start` may be `result` itself, or have no
/// data.
void multiply_with_onednn(Matrix result, Matrix start, Matrix a, Matrix b);

/// The same with the faster kernels.
void multiply(const Matrix& result, const Matrix& start, const Matrix& a, const Matrix& b);

}  // namespace fulmen::detail
