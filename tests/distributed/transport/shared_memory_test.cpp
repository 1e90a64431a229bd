// No public call reaches a subgroup, so this test takes the backend itself.
#include "distributed/transport/shared_memory.h"

#include <future>

#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using SharedMemoryBackend = Sandbox;

/// What `rank` gets when each rank r of a group gives `parts[i] * (r + 1)` to rank i.
at::Tensor reduce_scatter(const c10::intrusive_ptr<c10d::Store>& store, int rank, const at::Tensor& parts) {
  const auto size = static_cast<int>(parts.size(0));
  at::Tensor rows = parts * (rank + 1);
  at::Tensor own = torch::empty_like(parts[rank]);
  detail::make_shared_memory(*store, rank, size, /*spins=*/true, [] {})
      ->_reduce_scatter_base(own, rows)
      ->wait();
  return own;
}

TEST_F(SharedMemoryBackend, TwoGroupsReduceScatterSideBySide) {
  std::vector<std::pair<std::future<at::Tensor>, at::Tensor>> ranks;
  for (const int size : {2, 3}) {
    const auto store = c10::make_intrusive<c10d::HashStore>();
    const at::Tensor parts =
        torch::randint(1000, {size, 700'001}, at::kInt);  // Each fills nearly three slots.
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back(std::async(std::launch::async, reduce_scatter, store, rank, parts),
                         parts[rank] * (size * (size + 1) / 2));
    }
  }
  for (auto& [got, wanted] : ranks) EXPECT_TRUE(got.get().equal(wanted));
}

}  // namespace
}  // namespace fulmen::testing
