#include <algorithm>
#include <cmath>
#include <iomanip>
#include <set>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

bool can_go_unquoted(std::string text) {
  text = lower_case(std::move(text));
  const std::set<std::string> taken = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"};
  const auto plain = [](char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_'; };
  return !text.empty() && text.front() >= 'a' && std::ranges::all_of(text, plain) && !taken.contains(text);
}

/// Whether YAML forbids the character, or takes it for a line break or a byte order mark.
bool needs_escape(std::uint32_t point) {
  return is_control(point) || point == 0x2028 || point == 0x2029 || point == 0xfeff;
}

std::string quote(const std::string& text) {
  if (can_go_unquoted(text)) return text;
  const bool utf8 = is_utf8(text);
  std::string quoted = "\"";
  for (std::size_t at = 0; at < text.size();) {
    const auto [point, length] = utf8 ? first_code_point(std::string_view(text).substr(at))
                                      : std::pair<std::uint32_t, std::size_t>(text[at] & 0xff, 1);
    if (needs_escape(point) || (point > 0x7f && !utf8)) {
      quoted += concat(length == 1 ? "\\x" : "\\u", std::hex, std::setw(length == 1 ? 2 : 4),
                       std::setfill('0'), point);
    } else {
      quoted.append(point == '"' || point == '\\' ? "\\" : "").append(text, at, length);
    }
    at += length;
  }
  return quoted + '"';
}

std::string real_text(double number) {
  if (std::isnan(number)) return ".nan";
  if (std::isinf(number)) return number > 0 ? ".inf" : "-.inf";
  std::string text = number_text(number);
  // Without a point, YAML 1.1 takes "1e-05" for text.
  return text.find('.') == std::string::npos ? text.insert(text.find('e'), ".0") : text;
}

std::string flow(const Value& value);

/// A key, with `gap` before the colon that follows if the key must be marked as one.
std::string key_text(const Value& key, const std::string& gap) {
  // Python cannot hash a list, so a compound key goes as text.
  const bool compound = key.is<Value::Dict>() || key.is<Value::List>() || key.is<Value::Tuple>();
  const std::string text = compound ? quote(flow(key)) : flow(key);
  constexpr std::size_t longest_unmarked = 1000;  // YAML looks 1,024 characters ahead for the colon.
  return text.size() > longest_unmarked ? "? " + text + gap : text;
}

std::string flow(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is<bool>()) return value.as_bool() ? "true" : "false";
  if (value.is<std::int64_t>()) return concat(value.as_int());
  if (value.is<double>()) return real_text(value.as_double());
  if (value.is<std::string>()) return quote(value.as_string());
  if (value.is<at::Tensor>()) return quote(concat(value));
  std::vector<std::string> parts;
  if (value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) parts.push_back(key_text(key, " ") + ": " + flow(item));
    return "{" + join(parts, parts.size()) + "}";
  }
  for (const Value& item : value.as_list()) parts.push_back(flow(item));
  return "[" + join(parts, parts.size()) + "]";
}

bool is_block(const Value& value) {
  return value.is<Value::Dict>() && !value.as_dict().empty();
}

std::string block(const Value& value, const std::string& indent) {
  std::string text;
  for (const auto& [key, item] : value.as_dict()) {
    text.append(indent).append(key_text(key, concat('\n', indent)));
    text += is_block(item) ? ":\n" + block(item, indent + "  ") : ": " + flow(item) + "\n";
  }
  return text;
}

}  // namespace

std::string yaml_text(const Value& value) {
  return is_block(value) ? block(value, "") : flow(value) + "\n";
}

}  // namespace fulmen::detail
