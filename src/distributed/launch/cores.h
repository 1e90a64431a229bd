#pragma once

#include <sched.h>
#include <vector>

namespace fulmen::detail {

/// The cores that this thread may run on.
cpu_set_t allowed_cores();
/// How many it would have if nobody had bound it.
int unbound_cores();
/// How many cores' worth of time the container has, rounded up. It is infinite if there is no limit.
double core_quota();
/// The allowed cores, but no more than that.
int usable_cores();

/// A rank's part of the cores, given those of `all` ranks on its machine. A core is divided among the ranks
/// that may run on it, so ranks that a launcher has bound to cores of their own keep them all.
double core_share(const cpu_set_t& own, const std::vector<cpu_set_t>& all);

}  // namespace fulmen::detail
