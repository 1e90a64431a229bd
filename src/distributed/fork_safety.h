#pragma once

#include <string>

// What a process may hold that does not survive `fork`.
namespace fulmen::detail {

/// Stops OpenMP's threads where that is needed, and throws if another thread stays busy.
void make_fork_safe();

/// What to add to a forked rank's failure if this process has used an accelerator, and otherwise nothing.
std::string accelerator_hint();

}  // namespace fulmen::detail
