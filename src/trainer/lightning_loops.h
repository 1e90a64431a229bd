#pragma once

#include <fulmen/core/value.h>

#include "trainer/progress.h"

// Progress in the form of Lightning's "loops" entry, so that each trainer can continue the other's runs.
namespace fulmen::detail {

/// The release whose format is written. Lightning migrates from it.
inline constexpr const char* lightning_version = "2.6.6";

Value lightning_loops(const Progress& at);
void read_lightning_loops(const Value& checkpoint, Progress& at);

}  // namespace fulmen::detail
