#include <fulmen/core/seed.h>
#include <fulmen/data/combined.h>

#include "support/support.h"

// Weighted and combined loaders give several ranks the batches of one process.
namespace fulmen::testing {
namespace {

using LoadersOnRanks = Sandbox;

/// Each step moves a weight a tenth of the way to the mean of its part, so the end depends on every batch and
/// on their order.
template <class Parts>
struct Follower : Model<Parts> {
  torch::Tensor w = this->register_parameter("w", torch::zeros({3}, torch::kDouble));

  torch::Tensor loss(const torch::Tensor& x, int part = 0) const { return (w[part] - x).square().mean() / 2; }
  torch::Tensor loss(const std::tuple<torch::Tensor, std::tuple<torch::Tensor, torch::Tensor>>& batch) const {
    const auto& [first, rest] = batch;
    return loss(first, 0) + loss(std::get<0>(rest), 1) + loss(std::get<1>(rest), 2);
  }

  torch::Tensor training_step(const Parts& batch, Context& /*ctx*/) override { return loss(batch); }
  Optimizers configure_optimizers(Context& /*ctx*/) override {
    return torch::optim::SGD(this->parameters(), 0.1);
  }
};

template <class Parts>
torch::Tensor fit_follower(const Loader<Parts>& data, const TrainerOptions& options,
                           const RunOptions& run = {}) {
  seed_everything(0);
  Follower<Parts> model;
  Trainer(logged(options)).fit(model, data, run);
  return model.w.detach();
}

/// Square roots, as different sets of them have different sums. The ranks' batches add up to 6.
Loader<torch::Tensor> shuffled_roots(std::int64_t count, int ranks) {
  return tensor_loader(torch::arange(count, torch::kDouble).sqrt(),
                       {.batch_size = 6 / ranks, .num_workers = ranks - 1, .shuffle = true});
}

Loader<torch::Tensor> weighted_roots(int ranks, bool replacement = true) {
  return weighted_loader(shuffled_roots(30, ranks), torch::arange(30) % 3,
                         {.num_samples = 19, .replacement = replacement});
}

/// An epoch has 5 batches. The inner loader starts again after 2, and both end on a short one.
auto nested_roots(int ranks) {
  return combined_loader(
      CombineMode::max_size_cycle, shuffled_roots(28, ranks),
      combined_loader(CombineMode::min_size, shuffled_roots(9, ranks), weighted_roots(ranks)));
}

template <class Make>
void expect_ranks_follow_one_process(const Make& make) {
  const torch::Tensor expected = fit_follower(make(1), {.max_epochs = 2});
  EXPECT_GT(expected[0].item<double>(), 1);
  for (const int ranks : {2, 3}) {
    EXPECT_TRUE(fit_follower(make(ranks), {.devices = ranks, .max_epochs = 2}).allclose(expected, 0, 1e-6))
        << ranks;
  }
}

/// Stops 2 ranks within an epoch, and resumes on as many or more.
template <class Make>
void expect_resumed_ranks_follow_one_process(const Make& make) {
  const torch::Tensor expected = fit_follower(make(1), {.max_epochs = 2});
  for (const auto& [steps, ranks] : {std::pair(3, 2), {7, 3}}) {
    fs::remove_all("runs");
    EXPECT_FALSE(fit_follower(make(2), {.devices = 2, .max_steps = steps}).allclose(expected, 0, 1e-6));
    EXPECT_TRUE(fit_follower(make(ranks), {.devices = ranks, .max_epochs = 2}, {.ckpt_path = "last"})
                    .allclose(expected, 0, 1e-6))
        << "from step " << steps;
  }
}

TEST_F(LoadersOnRanks, AWeightedLoaderEqualsOneProcess) {
  for (const bool replacement : {true, false}) {
    expect_ranks_follow_one_process([&](int ranks) { return weighted_roots(ranks, replacement); });
  }
}

TEST_F(LoadersOnRanks, AWeightedLoaderResumes) {
  expect_resumed_ranks_follow_one_process([](int ranks) { return weighted_roots(ranks); });
}

TEST_F(LoadersOnRanks, NestedCombinedLoadersWithWorkersEqualOneProcess) {
  expect_ranks_follow_one_process(nested_roots);
}

TEST_F(LoadersOnRanks, NestedCombinedLoadersResume) {
  expect_resumed_ranks_follow_one_process(nested_roots);
}

}  // namespace
}  // namespace fulmen::testing
