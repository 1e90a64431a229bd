#include "launch/placement.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <sched.h>
#include <unistd.h>

#include "core/text.h"

namespace fulmen::detail {

Placement sibling(Placement first, int local_rank) {
  first.rank += local_rank;
  first.local_rank = local_rank;
  return first;
}

bool is_loopback(std::string_view address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

std::string ranks_text(const std::vector<int>& ranks) {
  return (ranks.size() == 1 ? "rank " : "ranks ") + join(ranks, 32);
}

int usable_cores() {
  cpu_set_t allowed;
  const int cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                        ? CPU_COUNT(&allowed)
                        : static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) || period <= 0) return cores;
  return std::clamp(static_cast<int>((quota + period - 1) / period), 1, cores);
}

}  // namespace fulmen::detail
