#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <string_view>

namespace fulmen {

enum class MessageLevel : std::uint8_t {
  /// Details that help to find a fault.
  debug,
  /// What the run is doing.
  info,
  /// What you should look into.
  warning,
  /// What has ended a call.
  error,
  /// As the least level that is shown, it hides all messages.
  silent,
};

/// Receives each message, without a prefix or a newline. It may be called from any thread, one at a time.
using MessageSink = std::function<void(MessageLevel, std::string_view)>;

/// Drops messages below `level`, which is `info` at first. Returns the previous level.
MessageLevel set_message_level(MessageLevel level);

/// Sends messages to `sink`, or to standard error if it is empty. Returns the previous sink.
MessageSink set_message_sink(MessageSink sink);

/// These do nothing on ranks other than 0.
void rank_zero_debug(std::string_view message);
void rank_zero_info(std::string_view message);
void rank_zero_warn(std::string_view message);

namespace detail {
/// Reports the exception that ends a program, unless the job has reported its cause already.
void report_once(const std::exception_ptr& exception);
}  // namespace detail

}  // namespace fulmen
