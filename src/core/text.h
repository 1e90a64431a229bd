#pragma once

#include <chrono>
#include <string>

#include <ATen/core/Tensor.h>

#include <fulmen/core/error.h>
#include <fulmen/core/text.h>

namespace fulmen::detail {

/// A tensor's type and shape, as in "float32[8, 4]".
std::string tensor_text(const at::Tensor& tensor);

/// As in "2.5 s".
std::string seconds_text(std::chrono::duration<double> time);

/// "a, b, c", cut off with a count of the rest after `most` items.
template <class Items>
std::string join(const Items& items, std::size_t most = 8) {
  std::string text;
  std::size_t shown = 0;
  for (const auto& item : items) {
    if (shown == most) return concat(text, " and ", items.size() - most, " more");
    text += concat(shown++ == 0 ? "" : ", ", item);
  }
  return text;
}

}  // namespace fulmen::detail
