#include "core/text.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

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

std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

bool is_utf8(std::string_view text) {
  constexpr std::array<std::uint32_t, 5> smallest = {0, 0, 0x80, 0x800, 0x10000};  // By length.
  for (std::size_t i = 0; i < text.size();) {
    const auto lead = static_cast<std::uint8_t>(text[i++]);
    const auto length = static_cast<std::size_t>(std::countl_one(lead));
    if (length == 0) continue;
    if (length == 1 || length > 4 || text.size() - i < length - 1) return false;
    std::uint32_t point = lead & (0x7fU >> length);
    for (const std::size_t end = i + length - 1; i < end; ++i) {
      const auto next = static_cast<std::uint8_t>(text[i]);
      if (std::countl_one(next) != 1) return false;
      point = (point << 6U) | (next & 0x3fU);
    }
    if (point < smallest.at(length) || point > 0x10ffff || (point >= 0xd800 && point < 0xe000)) return false;
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const auto lead = static_cast<std::uint8_t>(text.front());
    const std::string_view character =
        text.substr(0, static_cast<std::size_t>(std::max(std::countl_one(lead), 1)));
    const bool sound = is_utf8(character);
    const bool control = lead < 0x20 || lead == 0x7f || (lead == 0xc2 && character < "\u00a0") ||
                         character == "\ufffe" || character == "\uffff";
    shown += sound && !control ? character : "?";
    text.remove_prefix(sound ? character.size() : 1);
  }
  return shown;
}

std::string tensor_text(const at::Tensor& tensor) {
  if (!tensor.defined()) return "an undefined tensor";
  return concat(c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes());
}

std::string seconds_text(std::chrono::duration<double> time) {
  return concat(std::round(time.count() * 10) / 10, " s");
}

std::string class_name(const std::type_info& type) {
  std::string name = c10::demangle(type.name());
  name.resize(std::min(name.size(), name.find('<')));
  const std::size_t colon = name.rfind(':');
  return colon == std::string::npos ? name : name.substr(colon + 1);
}

}  // namespace fulmen::detail
