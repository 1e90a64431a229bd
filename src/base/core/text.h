#pragma once

#include <charconv>
#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <typeinfo>

#include <ATen/core/Tensor.h>

#include <fulmen/core/error.h>
#include <fulmen/core/value.h>

namespace fulmen::detail {

/// The shortest text that reads back as `number`, as Python prints it: "0.1", "3.0", "1e-05", "nan".
std::string number_text(double number);

/// Empty unless all of `text` is such a number.
template <class Number>
std::optional<Number> parse_number(const std::string& text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && end == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// The code point that starts a non-empty `text`, and its bytes: 0 if they are not UTF-8.
std::pair<std::uint32_t, std::size_t> first_code_point(std::string_view text);
bool is_utf8(std::string_view text);

/// Whether a code point is a control character, or no character at all.
bool is_control(std::uint32_t point);
/// Text that is safe to show: control characters and broken UTF-8 become "?".
std::string printable(std::string_view text);

/// A cell of a CSV file, in quotes if it needs them.
std::string csv_quoted(const std::string& text);

/// Text as it is, and any other value as it is printed.
std::string plain_text(const Value& value);

/// The leaves of nested dictionaries, with dotted names.
std::vector<std::pair<std::string, Value>> flatten(const Value& value, const std::string& name = {});

/// A YAML document that reads back as `value`, with text always as text.
std::string yaml_text(const Value& value);

/// The name of a class without its namespaces or template arguments.
std::string class_name(const std::type_info& type);
std::string class_name(std::string name);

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
