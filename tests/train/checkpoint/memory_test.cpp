#include <malloc.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>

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

/// The most memory that one of four ranks takes for a fit with AdamW, which ends in mid-epoch with a
/// checkpoint. If there is one already, it resumes from that.
double peak_of_four_ranks(std::int64_t layers, std::int64_t width, const TrainerOptions& options,
                          bool background) {
  malloc_trim(0);  // The ranks would inherit what earlier fits have freed.
  Net model;
  for (std::int64_t i = 0; i < layers; ++i)
    model.register_parameter(detail::concat('w', i), torch::eye(width));
  model.between = [&](const torch::Tensor& x) {
    torch::Tensor hidden = x.repeat({1, width / 8});
    for (const torch::Tensor& weight : model.parameters(false)) hidden = torch::linear(hidden, weight);
    return hidden.slice(1, 0, 8);
  };
  model.optimizers = [&](Context&) { return Optimizers(torch::optim::AdamW(model.parameters(), 1e-6)); };
  double peak = 0;
  model.register_state("peak", peak);
  Trainer trainer(logged(options));
  trainer.add<ModelCheckpoint>({.background = background});
  trainer.add<LambdaCallback>({.on_fit_end = [&](Context& ctx) {
    peak = ctx.all_reduce(static_cast<double>(status_bytes("VmHWM:")), Reduce::max);
  }});
  trainer.fit(model, loader_of(128), {.ckpt_path = "last"});
  return peak;
}

/// Of 50 million parameters, beyond what the same fit takes with next to none.
double bytes_per_parameter(Shard shard, bool background, std::int64_t steps) {
  constexpr std::int64_t layers = 12;
  constexpr std::int64_t width = 2048;
  TrainerOptions options{.devices = 4, .max_steps = steps, .run_name = "empty", .shard = shard};
  const double empty = peak_of_four_ranks(layers, 8, options, background);
  options.run_name = "large";
  const double bytes =
      (peak_of_four_ranks(layers, width, options, background) - empty) / (layers * width * width);
  std::cout << bytes << " bytes a parameter\n";
  return bytes;
}

TEST_F(Memory, FourShardedRanksTakeElevenBytesAParameterToSaveAndToResume) {
  EXPECT_LT(bytes_per_parameter(Shard::optimizer, true, 3), 11);
  EXPECT_LT(bytes_per_parameter(Shard::optimizer, true, 5), 11);
}

TEST_F(Memory, WithoutShardingOnlyABackgroundSaveCopiesTheState) {
  EXPECT_LT(bytes_per_parameter(Shard::none, true, 3), 29);
  fs::remove_all("runs");
  EXPECT_LT(bytes_per_parameter(Shard::none, false, 3), 18);
  EXPECT_LT(bytes_per_parameter(Shard::none, false, 5), 18);
}

}  // namespace
}  // namespace fulmen::testing
