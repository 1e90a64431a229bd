#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <typeinfo>

#include <ATen/core/Tensor.h>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The shortest text that reads back as `number`, as Python prints it: "0.1", "3.0", "1e-05", "nan".
std::string number_text(double number);

bool is_utf8(std::string_view text);

/// Text that is safe to show: control characters and broken UTF-8 become "?".
std::string printable(std::string_view text);

/// A YAML document that reads back as `value`, with text always as text.
std::string yaml_text(const Value& value);

/// The name of a class without its namespaces or template arguments.
std::string class_name(const std::type_info& type);

/// With A to Z in lower case, whatever the locale.
std::string lower_case(std::string text);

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
