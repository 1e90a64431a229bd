#include <fstream>
#include <random>
#include <sys/resource.h>
#include <thread>

#include <c10/core/CPUAllocator.h>

#include <fulmen/callbacks/lambda.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using CachedBlocks = Sandbox;

constexpr std::int64_t floats_in_a_megabyte = 1 << 18;

void in_each_step(int steps, const std::function<void(std::int64_t)>& work) {
  Adder model;
  Trainer trainer(quiet({.max_steps = steps}));
  trainer.add<LambdaCallback>({.on_train_batch_start = [&](Context& ctx) { work(ctx.global_step()); }});
  trainer.fit(model, ones());
}

double megabytes_in_memory() {
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize() / (1 << 20);
}

TEST_F(CachedBlocks, ServeTheNextStepWithoutPageFaults) {
  std::vector<long> faults;
  in_each_step(8, [&](std::int64_t) {
    std::vector<torch::Tensor> all;
    for (const int megabytes : {70, 1, 40, 9}) all.push_back(torch::ones({megabytes * floats_in_a_megabyte}));
    rusage usage{};
    getrusage(RUSAGE_THREAD, &usage);
    faults.push_back(usage.ru_minflt);
  });
  EXPECT_LT(faults[7] - faults[3], 200);  // Even in huge pages, four steps would take 240.
}

TEST_F(CachedBlocks, StayWithinTheirBoundAndGoWithTheCall) {
  in_each_step(1, [](std::int64_t) { torch::ones({floats_in_a_megabyte}); });
  const double before = megabytes_in_memory();
  torch::Tensor kept;
  // No block fits where an earlier one was.
  in_each_step(40, [&](std::int64_t step) {
    const torch::Tensor large = torch::ones({(200 + (4 * step)) * floats_in_a_megabyte});
    kept = torch::ones({30 * floats_in_a_megabyte});
    EXPECT_LT(megabytes_in_memory() - before, 1.1 * static_cast<double>(260 + (4 * step)));
  });
  EXPECT_LT(megabytes_in_memory() - before, 40);
  EXPECT_TRUE(kept.min().equal(kept.max()));
  kept.reset();
  EXPECT_LT(megabytes_in_memory() - before, 10);
}

TEST_F(CachedBlocks, TakeNoNewAddressesForEachLargerTensor) {
  std::vector<std::int64_t> pages;
  in_each_step(50, [&](std::int64_t step) {
    torch::empty({(260 + (3 * step)) * floats_in_a_megabyte});
    std::ifstream("/proc/self/statm") >> pages.emplace_back();
  });
  EXPECT_LT((pages.back() - pages.front()) * getpagesize() / (1 << 20), 500);
}

TEST_F(CachedBlocks, KeepTheirValuesWhileOthersComeAndGo) {
  std::mt19937 dice(0);  // NOLINT(*-random-generator-seed)
  std::array<torch::Tensor, 40> all;
  const auto expect_whole = [&](std::size_t place) {
    const auto [least, most] =
        torch::aminmax(all.at(place).defined() ? all.at(place) : torch::full({1}, place));
    EXPECT_EQ(least.item<std::int64_t>(), place);
    EXPECT_EQ(most.item<std::int64_t>(), place);
  };
  for (int fit = 0; fit < 3; ++fit) {
    in_each_step(300, [&](std::int64_t step) {
      const std::size_t place = dice() % all.size();
      expect_whole(place);
      if (step % 7 == 0) std::jthread([&] { all.at(place).reset(); }).join();
      all.at(place) =
          torch::full({static_cast<std::int64_t>(1 + (dice() % (1U << (10 + (dice() % 12)))))}, place);
    });
    for (std::size_t place = 0; place < all.size(); ++place) expect_whole(place);
  }
}

TEST_F(CachedBlocks, CanBeFreedWithoutTheirTensorAfterTheCall) {
  void* early = c10::GetCPUAllocator()->raw_allocate(1 << 20);
  void* late = nullptr;
  in_each_step(1, [&](std::int64_t) {
    c10::GetCPUAllocator()->raw_deallocate(early);
    late = c10::GetCPUAllocator()->raw_allocate(1 << 20);
    EXPECT_ERROR("can't allocate memory", torch::empty({1LL << 58}));
  });
  c10::GetCPUAllocator()->raw_deallocate(late);
  in_each_step(1, [](std::int64_t) {});
  EXPECT_EQ(c10::GetCPUAllocator(), c10::GetDefaultCPUAllocator());
}

}  // namespace
}  // namespace fulmen::testing
