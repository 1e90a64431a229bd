#include "distributed/launch/placement.h"

#include "base/core/text.h"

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

}  // namespace fulmen::detail
