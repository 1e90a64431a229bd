#pragma once

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// A checkpoint knows its weights by name in several places. Where a hook has moved a tensor to another name
/// in `state_dict`, this does so in the others. `before` is the checkpoint as the hook got it.
void follow_renames(const Checkpoint& before, Checkpoint& checkpoint);

}  // namespace fulmen::detail
