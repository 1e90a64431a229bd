#include "distributed/transport/core_share.h"

#include <algorithm>
#include <cstring>

#include "base/core/environment.h"
#include "distributed/launch/cores.h"
#include "distributed/transport/job_store.h"

namespace fulmen::detail {

double agree_on_core_share(c10d::Store& store, int world_size) {
  const std::string key = "cores of " + host_name();
  const cpu_set_t own = allowed_cores();
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(&own);
  store.append(key, {bytes, bytes + sizeof own});
  count_in(store, "cores", world_size, /*waits=*/true);

  const std::vector<std::uint8_t> joined = store.get(key);
  std::vector<cpu_set_t> all(joined.size() / sizeof own);
  std::memcpy(all.data(), joined.data(), all.size() * sizeof own);
  return std::min(core_share(own, all), core_quota() / static_cast<double>(all.size()));
}

}  // namespace fulmen::detail
