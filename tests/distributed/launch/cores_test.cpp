// A test machine has too few cores to show this through a Trainer.
#include "distributed/launch/cores.h"

#include "support/support.h"

namespace fulmen::testing {
namespace {

/// The threads of the first of some ranks, each of which may use a range of cores.
int threads_of_first(const std::vector<std::pair<int, int>>& ranges) {
  std::vector<cpu_set_t> all;
  for (const auto& [first, end] : ranges) {
    cpu_set_t& cores = all.emplace_back();
    for (int core = first; core < end; ++core) CPU_SET(core, &cores);
  }
  return static_cast<int>(detail::core_share(all.front(), all));
}

TEST(Cores, AreDividedAmongTheRanksThatMayUseThem) {
  EXPECT_EQ(threads_of_first({{0, 30}, {0, 30}, {0, 30}}), 10);
  EXPECT_EQ(threads_of_first({{0, 8}, {8, 16}, {16, 24}, {24, 32}}), 8);
  EXPECT_EQ(threads_of_first({{0, 16}, {16, 32}, {0, 16}, {16, 32}}), 8);
}

}  // namespace
}  // namespace fulmen::testing
