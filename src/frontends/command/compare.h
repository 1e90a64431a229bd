#pragma once

namespace fulmen::detail {

/// `fulmen runs` or `fulmen report`, whichever `argv[0]` is. Returns the exit status.
int compare_runs(int argc, const char* const* argv);

}  // namespace fulmen::detail
