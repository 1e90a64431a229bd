#include <random>

#include <fulmen/data/windows.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Windows = Sandbox;

/// Of a series whose values are the steps' numbers: each window's steps.
std::vector<std::vector<std::int64_t>> steps_in(const Loader<Example>& loader) {
  std::vector<std::vector<std::int64_t>> all;
  for (const Example& batch : loader.epoch()) {
    for (const torch::Tensor& row : torch::cat({batch.data, batch.target}, 1).unbind())
      all.emplace_back(row.const_data_ptr<std::int64_t>(), row.const_data_ptr<std::int64_t>() + row.numel());
  }
  return all;
}

TEST_F(Windows, AreAllThatFitBetweenTheBreaks) {
  std::mt19937 dice(0);  // NOLINT(*-random-generator-seed): the cases must repeat.
  const auto draw = [&](std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution(least, most)(dice);
  };
  for (int round = 0; round < 50; ++round) {
    const WindowOptions options{.future = draw(0, 3), .past = draw(1, 4), .stride = draw(1, 5)};
    const std::vector<std::int64_t> ends = {draw(1, 9), draw(10, 20), draw(30, 40)};
    std::vector<std::vector<std::int64_t>> expected;
    for (std::int64_t start = 0; const std::int64_t end : ends) {
      for (; start + options.past + options.future <= end; start += options.stride) {
        std::vector<std::int64_t>& steps = expected.emplace_back(options.past + options.future);
        std::iota(steps.begin(), steps.end(), start);
      }
      start = end;
    }
    const auto read = [](std::int64_t first, std::int64_t count) {
      return torch::arange(first, first + count);
    };
    const Series series{.breaks = {ends[0], ends[1]}, .length = ends[2], .read = read};
    EXPECT_EQ(steps_in(window_loader(series, options, {.batch_size = 3, .num_workers = round % 3})),
              expected);
  }
}

TEST_F(Windows, ThePartsOfASplitShareNoStep) {
  for (const std::int64_t stride : {1, 2, 3, 7}) {
    const auto all =
        window_loader(torch::arange(100), {.future = 2, .past = 3, .stride = stride}, {.shuffle = true});
    const auto [train, val] = random_split(all, {0.7, 0.3});
    const std::int64_t last_trained = std::ranges::max(steps_in(train)).back();
    const std::int64_t first_validated = std::ranges::min(steps_in(val)).front();
    EXPECT_LT(last_trained, first_validated);
    EXPECT_LE(first_validated - last_trained, stride < 5 ? stride : 2 * stride);
  }
}

TEST_F(Windows, ReadATensorWhereItLiesAndNameAMistake) {
  const torch::Tensor series = torch::zeros({4}, torch::kLong);
  const auto loader = window_loader(series, {.past = 3});
  series.copy_(torch::arange(4));
  EXPECT_EQ(steps_in(loader), (std::vector<std::vector<std::int64_t>>{{0, 1, 2, 3}}));
  EXPECT_ERROR("the series has 4; make the window shorter", window_loader(series, {.past = 4}));
  EXPECT_ERROR("stride is 0", window_loader(series, {.stride = 0}));
  EXPECT_ERROR("first dimension for time", window_loader(torch::zeros({}), {}));
}

}  // namespace
}  // namespace fulmen::testing
