#pragma once

namespace fulmen::detail {

/// `fulmen export`, with that word as `argv[0]`. Returns the exit status.
int export_run(int argc, const char* const* argv);

}  // namespace fulmen::detail
