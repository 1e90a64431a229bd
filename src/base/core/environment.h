#pragma once

#include <optional>
#include <string>

namespace fulmen::detail {

/// An environment variable as it is, or "" if it is unset.
std::string raw_variable(const char* name);
/// The same without blanks around it, unless it is unset or all blank.
std::optional<std::string> variable(const char* name);
/// The same as a whole number. Throws if it is something else.
std::optional<int> number_variable(const char* name);

std::string host_name();

/// While one lives, a variable has a `value`. If that is empty, the variable is unset.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value);
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable();

 private:
  const char* name_;
  std::optional<std::string> before_;
};

/// The same, unless the variable has a value already.
struct DefaultVariable : ScopedVariable {
  DefaultVariable(const char* name, const std::string& value)
      : ScopedVariable(name, variable(name).value_or(value)) {}
};

}  // namespace fulmen::detail
