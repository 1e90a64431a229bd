#pragma once

#include <exception>
#include <string>
#include <string_view>

#include <fulmen/core/messages.h>

namespace fulmen::detail {

/// Tells the `rank_zero_*` functions which rank this process is.
void set_process_rank(int rank);

/// Emits a message from whichever rank this is.
void report(MessageLevel level, std::string_view message);

/// Notes that a failure's cause has been reported, by whichever rank. If it then goes uncaught, the process
/// ends without printing it again.
void note_reported(const std::string& cause);

/// An exception's message, without the stack trace that LibTorch appends, and with the limit that it met.
std::string describe(const std::exception_ptr& exception);

}  // namespace fulmen::detail
