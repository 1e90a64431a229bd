#include "core/environment.h"

#include <charconv>
#include <cstdlib>
#include <iomanip>

#include <fulmen/core/options.h>

namespace fulmen::detail {

std::optional<std::string> variable(const char* name) {
  const char* raw = std::getenv(name);
  const std::string value = raw == nullptr ? "" : raw;
  const char* blank = " \t\r\n";
  const std::size_t first = value.find_first_not_of(blank);
  if (first == std::string::npos) return std::nullopt;
  return value.substr(first, value.find_last_not_of(blank) + 1 - first);
}

std::optional<int> number_variable(const char* name) {
  const std::optional<std::string> text = variable(name);
  if (!text) return std::nullopt;
  int number = 0;
  const auto [end, error] = std::from_chars(text->data(), text->data() + text->size(), number);
  if (error != std::errc() || *end != '\0') {
    throw Error("the environment variable ", name, " is ", std::quoted(*text), "; it must be a whole number");
  }
  return number;
}

}  // namespace fulmen::detail
