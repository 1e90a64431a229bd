#pragma once

#include <string_view>
#include <vector>

namespace fulmen::detail {

/// Prints what the file among `arguments` holds, and returns the exit status.
int inspect(std::vector<std::string_view> arguments);

}  // namespace fulmen::detail
