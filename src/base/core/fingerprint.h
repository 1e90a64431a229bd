#pragma once

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// A number that changes when the tensors within `value` do. It reads them on their devices.
std::int64_t fingerprint_of_tensors(Value value);

}  // namespace fulmen::detail
