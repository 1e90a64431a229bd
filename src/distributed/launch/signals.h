#pragma once

#include <csignal>
#include <string>
#include <vector>

namespace fulmen::detail {

/// While it lives, the signals only set a flag. Those that the program ignores stay ignored.
class SignalCatcher {
 public:
  explicit SignalCatcher(const std::vector<int>& signals);
  SignalCatcher(const SignalCatcher&) = delete;
  SignalCatcher& operator=(const SignalCatcher&) = delete;
  ~SignalCatcher();

  /// The first signal that was caught, or 0.
  static int caught();

  /// SIGINT or SIGTERM if one was caught, first or not, or 0.
  static int caught_termination();

  /// Raises `signal` once the program's own handlers are back, for a call that ends with an exception.
  static void raise_afterwards(int signal);

  /// Whether the program had no handler of its own for `signal`.
  bool replaced_default(int signal) const;

  /// A second SIGINT kills at once, except in a process that is told of signals twice.
  static void expect_repeats();

 private:
  std::vector<std::pair<int, struct sigaction>> replaced_;
};

/// Whether raising `signal` now would end the process.
bool is_fatal(int signal);

std::string signal_name(int signal);

}  // namespace fulmen::detail
