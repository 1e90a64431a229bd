#pragma once

#include <string_view>
#include <vector>

namespace fulmen::detail {

/// Prints what the file among `arguments` holds, and returns the exit status. `program` starts each message.
int inspect(std::string_view program, std::vector<std::string_view> arguments);

}  // namespace fulmen::detail
