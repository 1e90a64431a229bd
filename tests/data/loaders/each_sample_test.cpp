#include <fulmen/core/seed.h>
#include <fulmen/data/arrays.h>
#include <fulmen/data/stream.h>
#include <fulmen/data/tokens.h>

#include "support/support.h"

// Each sample counts once, and none is both trained on and validated.
namespace fulmen::testing {
namespace {

using EachSample = Sandbox;

struct Echo : Adder {
  void predict_step(const torch::Tensor& x, Context& ctx) override { ctx.collect("x", x); }
};

torch::Tensor predicted(const Loader<torch::Tensor>& loader, int ranks) {
  Echo model;
  return Trainer(quiet({.devices = ranks})).predict(model, loader).outputs.at("x");
}

std::set<std::int64_t> values_in(const Loader<Example>& loader) {
  std::set<std::int64_t> values;
  for (const Example& batch : loader.epoch()) {
    const torch::Tensor all = torch::cat({batch.data.flatten(), batch.target.flatten()}).to(torch::kLong);
    values.insert(all.const_data_ptr<std::int64_t>(), all.const_data_ptr<std::int64_t>() + all.numel());
  }
  return values;
}

TEST_F(EachSample, AnEvaluationDropsNone) {
  const torch::Tensor all = torch::arange(100.0);
  const auto rows = tensor_loader(all, {.batch_size = 32, .drop_last = true});
  for (const int ranks : {1, 2}) {
    EXPECT_TRUE(predicted(rows, ranks).equal(all));
    EXPECT_TRUE(predicted(bucket_loader(rows, all.to(torch::kLong)), ranks).equal(all));
  }
}

TEST_F(EachSample, RanksTakeTurnsAtARange) {
  const torch::Tensor all = torch::arange(1.0, 10.0);
  EXPECT_TRUE(predicted(range_loader(all.split(2)), 2).equal(all));
  Adder model;
  EXPECT_EQ(
      Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, range_loader(all.split(2))).global_step, 3);
  EXPECT_EQ(model.value(), 2.5 + 6.5 + 9);

  struct Own : DataModule<torch::Tensor> {
    Loader<torch::Tensor> train_dataloader(Context& ctx) override {
      return range_loader(torch::full({2}, 1.0 + ctx.rank()).split(1));
    }
  } own;
  EXPECT_ERROR("set per_rank", Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, own));
}

TEST_F(EachSample, ARankWhoseStreamHasEndedGoesOnWithNone) {
  struct Counting : Adder {
    std::int64_t given = 0;
    Counting() { register_state("given", given, {.per_rank = true}); }
  };
  const auto weight = [](std::int64_t shorter, const std::vector<std::int64_t>& stops) {
    fs::remove_all("runs");
    double value = 0;
    for (const std::int64_t steps : stops) {
      Counting model;
      const auto stream = stream_loader([&](StreamPosition& at) -> std::optional<torch::Tensor> {
        if (model.given++ < (at.rank == 0 ? shorter : 6)) return torch::full({1}, at.rank == 0 ? 3.0 : 1.0);
        model.given = 0;
        return std::nullopt;
      });
      Trainer(logged({.devices = 2, .max_epochs = 2, .max_steps = steps}))
          .fit(model, stream, {.ckpt_path = "last"});
      value = model.value();
    }
    return value;
  };
  EXPECT_EQ(weight(2, {100}), 2 * ((2 * 2) + 4));
  EXPECT_EQ(weight(2, {4, 7, 100}), 2 * ((2 * 2) + 4));
  EXPECT_EQ(weight(0, {100}), 2 * 6);
}

TEST_F(EachSample, WindowsThatOverlapAreSplitByRanges) {
  const torch::Tensor series = torch::arange(1000, torch::kInt);
  write_text("tokens.bin", {static_cast<const char*>(series.const_data_ptr()), series.nbytes()});
  const torch::Tensor windows = series.unfold(0, 17, 1);
  const auto copied = tensor_loader(windows.slice(1, 0, 16).contiguous(), windows.select(1, 16).contiguous());
  for (const auto& [train, val] :
       {random_split(token_loader("tokens.bin", {.dtype = torch::kUInt32, .length = 16, .stride = 3}),
                     {0.8, 0.2}),
        random_split(tensor_loader(windows.slice(1, 0, 16), windows.select(1, 16)), {0.8, 0.2}),
        ordered_split(copied, {0.8, 0.2}, 16)}) {
    const std::set<std::int64_t> trained = values_in(train);
    EXPECT_GT(trained.size(), 750);
    EXPECT_LT(*trained.rbegin(), *values_in(val).begin());
  }
}

TEST_F(EachSample, RanksThatHaveDrawnOtherSplitsAreRefused) {
  struct Drawn : DataModule<torch::Tensor> {
    Loader<torch::Tensor> train_dataloader(Context& /*ctx*/) override {
      return dataset_loader(
          80, [order = torch::randperm(100, torch::kFloat)](std::int64_t i) { return order[i]; });
    }
  } data;
  Adder model;
  EXPECT_ERROR("the ranks' loaders have different samples",
               Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, data));
}

TEST_F(EachSample, AMappedFileThatIsRewrittenEndsTheFit) {
  write_text("tokens.bin", std::string(64, '\1'));
  fs::last_write_time("tokens.bin", fs::file_time_type());
  const auto windows = token_loader("tokens.bin", {.dtype = torch::kByte, .length = 4});
  struct Rewriter : Model<> {
    torch::Tensor w = register_parameter("w", torch::zeros({}));
    torch::Tensor training_step(const Example& batch, Context& /*ctx*/) override {
      require(batch.data.eq(1).all().item<bool>(), "it trains on the old tokens");
      write_text("tokens.bin", std::string(64, '\2'));
      return w.square();
    }
    Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 1); }
  } model;
  EXPECT_ERROR("tokens.bin\" has been rewritten", Trainer(quiet({.max_epochs = 1})).fit(model, windows));
}

}  // namespace
}  // namespace fulmen::testing
