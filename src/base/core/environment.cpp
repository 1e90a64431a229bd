#include "base/core/environment.h"

#include <cstdlib>
#include <iomanip>
#include <sys/utsname.h>

#include "base/core/text.h"

namespace fulmen::detail {

std::string raw_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<std::string> variable(const char* name) {
  const std::string value = raw_variable(name);
  const char* blank = " \t\r\n";
  const std::size_t first = value.find_first_not_of(blank);
  if (first == std::string::npos) return std::nullopt;
  return value.substr(first, value.find_last_not_of(blank) + 1 - first);
}

std::optional<int> number_variable(const char* name) {
  const std::optional<std::string> text = variable(name);
  if (!text) return std::nullopt;
  if (const std::optional<int> number = parse_number<int>(*text)) return number;
  throw Error("the environment variable ", name, " is ", std::quoted(*text), "; it must be a whole number");
}

std::string host_name() {
  utsname machine{};
  uname(&machine);
  return machine.nodename;
}

ScopedVariable::ScopedVariable(const char* name, const std::string& value) : name_(name) {
  if (const char* const before = std::getenv(name)) before_ = before;
  value.empty() ? unsetenv(name) : setenv(name, value.c_str(), /*replace=*/1);
}

ScopedVariable::~ScopedVariable() {
  before_ ? setenv(name_, before_->c_str(), /*replace=*/1) : unsetenv(name_);
}

}  // namespace fulmen::detail
