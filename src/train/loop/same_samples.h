#pragma once

#include <fulmen/data/source.h>

#include "distributed/comm/group.h"

namespace fulmen::detail {

/// Throws unless some samples of each loader that the ranks share out are the same on all of them. `training`
/// may be null. Collective.
void expect_same_samples(Group& group, const SourcePtr& training, const std::vector<SourcePtr>& evaluation);

}  // namespace fulmen::detail
