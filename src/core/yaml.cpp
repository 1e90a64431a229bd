#include <algorithm>
#include <cmath>
#include <iomanip>
#include <set>

#include "core/text.h"

namespace fulmen::detail {
namespace {

bool can_go_unquoted(std::string text) {
  text = lower_case(std::move(text));
  const std::set<std::string> taken = {"y", "n", "yes", "no", "on", "off", "true", "false", "null"};
  const auto plain = [](char c) { return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_'; };
  return !text.empty() && text.front() >= 'a' && std::ranges::all_of(text, plain) && !taken.contains(text);
}

std::string quote(const std::string& text) {
  if (can_go_unquoted(text)) return text;
  const bool utf8 = is_utf8(text);
  std::string quoted = "\"";
  for (const unsigned char c : text) {
    if (c < 0x20 || c == 0x7f || (c > 0x7f && !utf8)) {
      quoted += concat("\\x", std::hex, std::setw(2), std::setfill('0'), static_cast<int>(c));
    } else {
      quoted.append(c == '"' || c == '\\' ? "\\" : "").push_back(static_cast<char>(c));
    }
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

std::string flow(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is<bool>()) return value.as_bool() ? "true" : "false";
  if (value.is<std::int64_t>()) return concat(value.as_int());
  if (value.is<double>()) return real_text(value.as_double());
  if (value.is<std::string>()) return quote(value.as_string());
  if (value.is<at::Tensor>()) return quote(concat(value));
  std::vector<std::string> parts;
  if (value.is<Value::Dict>()) {
    for (const auto& [key, item] : value.as_dict()) parts.push_back(flow(key) + ": " + flow(item));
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
    text +=
        indent + flow(key) + (is_block(item) ? ":\n" + block(item, indent + "  ") : ": " + flow(item) + "\n");
  }
  return text;
}

}  // namespace

std::string yaml_text(const Value& value) {
  return is_block(value) ? block(value, "") : flow(value) + "\n";
}

}  // namespace fulmen::detail
