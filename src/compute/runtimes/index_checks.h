#pragma once

#include <functional>

#include "base/core/dispatch.h"

namespace fulmen::detail {

/// A tensor's values on the CPU, or an undefined tensor if they are not to be had there.
using HostValues = std::function<at::Tensor(const at::Tensor&)>;

/// Throws if one of an operator's labels, token ids or other indices is out of range, as LibTorch's kernels
/// for the CPU do. XLA would take the nearest valid index, or skip it.
void check_indices(const c10::FunctionSchema& schema, OperatorObserver::Values arguments,
                   const HostValues& on_host);

/// For indices that only the device has. From now on, where a thread includes `keys_above_autograd`, a label
/// out of range makes its loss NaN, and a token id its embedding.
void poison_bad_indices();

}  // namespace fulmen::detail
