#pragma once

namespace fulmen::detail {

/// The cores that this process may use, within its container's quota.
int usable_cores();

}  // namespace fulmen::detail
