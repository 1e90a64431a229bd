#include "base/core/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <iomanip>

#include <c10/util/Type.h>

namespace fulmen::detail {

std::string number_text(double number) {
  if (std::isnan(number)) return "nan";
  const double size = std::abs(number);
  const bool fixed = size == 0 || (size >= 1e-4 && size < 1e16);
  std::array<char, 32> buffer{};
  char* const end = std::to_chars(buffer.data(), buffer.data() + buffer.size(), number,
                                  fixed ? std::chars_format::fixed : std::chars_format::scientific)
                        .ptr;
  std::string text(buffer.data(), end);
  if (fixed && text.find('.') == std::string::npos) text += ".0";
  return text;
}

std::string csv_quoted(const std::string& text) {
  return text.find_first_of(",\"\r\n") == std::string::npos ? text : concat(std::quoted(text, '"', '"'));
}

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

std::pair<std::uint32_t, std::size_t> first_code_point(std::string_view text) {
  constexpr std::array<std::uint32_t, 5> smallest = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  const auto lead = static_cast<std::uint8_t>(text.front());
  const auto length = static_cast<std::size_t>(std::countl_one(lead));
  if (length == 0) return {lead, 1};
  if (length == 1 || length > 4 || text.size() < length) return {};
  std::uint32_t point = lead & (0x7fU >> length);
  for (const unsigned char next : text.substr(1, length - 1)) {
    if (std::countl_one(next) != 1) return {};
    point = (point << 6U) | (next & 0x3fU);
  }
  if (point < smallest.at(length) || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) return {};
  return {point, length};
}

bool is_utf8(std::string_view text) {
  for (std::size_t length = 0; !text.empty(); text.remove_prefix(length)) {
    length = first_code_point(text).second;
    if (length == 0) return false;
  }
  return true;
}

bool is_control(std::uint32_t point) {
  return point < 0x20 || (point >= 0x7f && point < 0xa0) || point == 0xfffe || point == 0xffff;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto [point, length] = first_code_point(text);
    shown += length > 0 && !is_control(point) ? text.substr(0, length) : "?";
    text.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

std::string plain_text(const Value& value) {
  return value.is<std::string>() ? value.as_string() : concat(value);
}

std::vector<std::pair<std::string, Value>> flatten(const Value& value, const std::string& name) {
  if (!value.is<Value::Dict>()) return {{name, value}};
  std::vector<std::pair<std::string, Value>> leaves;
  for (const auto& [key, item] : value.as_dict()) {
    std::ranges::move(flatten(item, name + (name.empty() ? "" : ".") + plain_text(key)),
                      std::back_inserter(leaves));
  }
  return leaves;
}

std::string tensor_text(const at::Tensor& tensor) {
  if (!tensor.defined()) return "an undefined tensor";
  return concat(c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes());
}

std::string seconds_text(std::chrono::duration<double> time) {
  return concat(std::round(time.count() * 10) / 10, " s");
}

std::string class_name(const std::type_info& type) {
  return class_name(c10::demangle(type.name()));
}

std::string class_name(std::string name) {
  name.resize(std::min(name.size(), name.find('<')));
  const std::size_t colon = name.rfind(':');
  return colon == std::string::npos ? name : name.substr(colon + 1);
}

}  // namespace fulmen::detail
