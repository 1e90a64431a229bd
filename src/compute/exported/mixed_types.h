#pragma once

#include "compute/exported/graph.h"

namespace fulmen::detail {

/// Calls a node's operator. An export has fixed what Python's code takes from a tensor's type, as in
/// `zeros(dtype=h.dtype)` and `finfo(h.dtype).min`. In a lower precision, such values meet tensors of 16
/// bits:
///
/// - An extreme of float32 becomes that of the narrow type.
/// - Fourier transforms and complex numbers are made from float32.
/// - A loss computes in the wider type, and a norm has its weights in that.
/// - Any other operator that refuses the two types gets the narrow one, or that of the tensor it writes to.
void call_operator(const Node& node, std::vector<c10::IValue>& stack);

}  // namespace fulmen::detail
