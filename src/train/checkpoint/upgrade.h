#pragma once

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// The checkpoint in a file's contents, whichever release has written it.
Checkpoint upgrade(Value file);

}  // namespace fulmen::detail
