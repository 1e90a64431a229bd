#pragma once

#include <type_traits>
#include <utility>

#include <c10/util/ScopeExit.h>

namespace fulmen::detail {

/// `place` has the `value` for as long as the result lives.
template <class T>
[[nodiscard]] auto set_for_scope(T& place, std::type_identity_t<T> value) {
  return c10::make_scope_exit([&place, outer = std::exchange(place, value)] { place = outer; });
}

}  // namespace fulmen::detail
