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

/// While one lives, a variable that was unset has a `value`, unless that is empty.
class DefaultVariable {
 public:
  DefaultVariable(const char* name, const std::string& value);
  DefaultVariable(const DefaultVariable&) = delete;
  DefaultVariable& operator=(const DefaultVariable&) = delete;
  ~DefaultVariable();

 private:
  const char* name_;
  bool is_ours_;
};

}  // namespace fulmen::detail
