#include "support/support.h"

namespace fulmen::testing {
namespace {

using Memory = Sandbox;

std::int64_t status_bytes(const std::string& key) {
  const std::string status = read_text("/proc/self/status");
  return std::stoll(status.substr(status.find(key) + key.size())) * 1024;
}

/// How far the process's memory rises during `work`.
std::int64_t rise_during(const std::function<void()>& work) {
  write_text("/proc/self/clear_refs", "5");  // Resets the peak.
  const std::int64_t before = status_bytes("VmRSS:");
  work();
  return status_bytes("VmHWM:") - before;
}

TEST_F(Memory, SavingAndLoadingTakeOneCopyOfTheState) {
  const std::int64_t size = std::getenv("FULMEN_LARGE") != nullptr ? 4'400'000'000 : 400'000'000;
  Net model;
  const torch::Tensor large = model.register_buffer("large", torch::full({size}, 3, torch::kByte));
  large[size - 1] = 7;
  Trainer trainer(logged({.max_epochs = 2}));
  trainer.add<ModelCheckpoint>({.save_last = size < INT32_MAX});
  const std::int64_t saving = rise_during([&] { trainer.fit(model, loader_of(4)); });
  large.zero_();
  const std::int64_t loading = rise_during([&] { trainer.fit(model, loader_of(4), {.ckpt_path = "last"}); });
  EXPECT_EQ(std::pair(large[0].item<int>(), large[size - 1].item<int>()), std::pair(3, 7));
  EXPECT_LT(saving, size * 5 / 4);
  EXPECT_LT(loading, size * 5 / 4);
  std::cout << "extra copies: " << static_cast<double>(saving) / static_cast<double>(size) << " to save, "
            << static_cast<double>(loading) / static_cast<double>(size) << " to load\n";
}

TEST_F(Memory, AStopInMidEpochCopiesNoWeights) {
  constexpr std::int64_t size = 200'000'000;
  Net model;
  model.register_buffer("large", torch::full({size}, 3, torch::kByte));
  Trainer trainer(quiet({.max_steps = 2}));
  EXPECT_LT(rise_during([&] { trainer.fit(model, loader_of(16)); }), size / 4);
}

}  // namespace
}  // namespace fulmen::testing
