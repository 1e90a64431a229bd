#pragma once

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// The checkpoint in a file's contents, whichever release has written it. Only this knows the older forms.
Checkpoint upgrade(Value file);

}  // namespace fulmen::detail
