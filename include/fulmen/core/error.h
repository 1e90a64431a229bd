#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace fulmen {

namespace detail {

/// Joins whatever can be written to a stream, whichever locale the program has chosen.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return std::move(text).str();
}

}  // namespace detail

/// What Fulmen throws. The message names the value at fault and, where there is one, the remedy.
class Error : public std::runtime_error {
 public:
  /// Joins the parts into its message.
  template <class... Parts>
  explicit Error(std::string_view start, const Parts&... rest)
      : std::runtime_error(detail::concat(start, rest...)) {}
};

/// A stepper has refused a batch whose loss is not finite. Its fit goes on as if that call had not been made.
class StepRefused : public Error {
 public:
  using Error::Error;
};

}  // namespace fulmen
