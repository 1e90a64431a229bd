#include "distributed/launch/cores.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>

namespace fulmen::detail {
namespace {

cpu_set_t every_core() {
  cpu_set_t cores;
  std::memset(&cores, 0xff, sizeof cores);
  return cores;
}

}  // namespace

cpu_set_t allowed_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? cores : every_core();
}

int unbound_cores() {
  const cpu_set_t bound = allowed_cores();
  cpu_set_t widest = every_core();
  sched_setaffinity(0, sizeof widest, &widest);  // The kernel narrows that to what the cgroup has.
  widest = allowed_cores();
  sched_setaffinity(0, sizeof bound, &bound);
  return CPU_COUNT(&widest);
}

double core_quota() {
  double quota = 0;
  double period = 0;
  const bool limited = std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && period > 0;
  return limited ? std::ceil(quota / period) : std::numeric_limits<double>::infinity();
}

int usable_cores() {
  const cpu_set_t allowed = allowed_cores();
  return static_cast<int>(std::min<double>(CPU_COUNT(&allowed), core_quota()));
}

double core_share(const cpu_set_t& own, const std::vector<cpu_set_t>& all) {
  double share = 1e-9;  // Three thirds are to make a whole.
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    const auto has_it = [&](const cpu_set_t& cores) { return CPU_ISSET(core, &cores) != 0; };
    if (has_it(own)) share += 1 / static_cast<double>(std::ranges::count_if(all, has_it));
  }
  return share;
}

}  // namespace fulmen::detail
