#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/data/combined.h>
#include <fulmen/data/stream.h>
#include <fulmen/trainer/sync_batch_norm.h>

#include "support/support.h"

// A step's gradient is that of the mean over everything in the step.
namespace fulmen::testing {
namespace {

using LossWeights = Sandbox;

double after_epoch(TrainerOptions options, const Loader<torch::Tensor>& data, Adder&& model = {}) {
  options.max_epochs = 1;
  Trainer(quiet(options)).fit(model, data);
  return model.value();
}

TEST_F(LossWeights, ShortBatchesAndShortGroupsCountForWhatTheyHold) {
  for (const int ranks : {1, 2, 4}) {
    EXPECT_FLOAT_EQ(after_epoch({.accumulate_grad_batches = 2, .devices = ranks},
                                numbers({1, 2, 3, 4, 10}, {.batch_size = 4 / ranks})),
                    4);
  }
  EXPECT_FLOAT_EQ(after_epoch({.accumulate_grad_batches = 3}, ones(5)), 2);
  EXPECT_FLOAT_EQ(after_epoch({.accumulate_grad_batches = 3, .devices = 2}, stream_of_ones(5)), 2);
  EXPECT_FLOAT_EQ(after_epoch({.accumulate_grad_batches = 3, .precision = Precision::fp16_mixed}, ones(5)),
                  2);
}

TEST_F(LossWeights, ABatchThatIsSkippedDoesNotDiluteTheOthers) {
  Adder model;
  model.step = [&](const torch::Tensor& x, Context&) {
    return x.item<double>() < 0 ? torch::Tensor() : model.loss(x);
  };
  Trainer(quiet({.accumulate_grad_batches = 2, .devices = 2, .max_epochs = 1}))
      .fit(model, numbers({-1, 2, 4, -1}));
  EXPECT_FLOAT_EQ(model.value(), 3);
}

/// Its samples are padded rows of tokens, and its loss is the mean over those that are not 0.
struct TokenMean : Adder {
  TokenMean() {
    step = [this](const torch::Tensor& x, Context& ctx) {
      const torch::Tensor value = -(w * x).sum() / weigh(x, ctx);
      if (automatic_optimization) return value;
      ctx.optimizers()[0].zero_grad();
      ctx.backward(value);
      ctx.step(ctx.optimizers()[0]);
      return value;
    };
  }
  static torch::Tensor weigh(const torch::Tensor& x, Context& ctx) {
    const torch::Tensor tokens = x.count_nonzero();
    ctx.log("before", x.sum() / tokens, {.on_epoch = true, .on_step = false});
    ctx.set_loss_weight(tokens);
    ctx.log("after", x.sum() / tokens, {.on_epoch = true, .on_step = false});
    ctx.log("tokens", tokens, {.on_epoch = true, .on_step = false, .reduce_fx = Reduce::sum});
    return tokens;
  }
  void validation_step(const torch::Tensor& x, Context& ctx) override { weigh(x, ctx); }
};

TEST_F(LossWeights, AMeanOverTokensIsRightAcrossBatchesAndRanks) {
  const torch::Tensor rows = torch::tensor({0., 0., 0., 1., 2., 3., 10., 0., 0., 0., 0., 0.}).view({4, 3});
  for (const auto& [ranks, accumulate] : {std::pair(1, 1), {1, 4}, {2, 2}, {4, 1}, {2, 0}, {4, 0}}) {
    for (const Precision precision : {Precision::fp32, Precision::fp16_mixed}) {
      SCOPED_TRACE(detail::concat(ranks, " ranks, accumulating ", accumulate));
      TokenMean model;
      model.automatic_optimization = accumulate > 0;
      const int batches = std::max(accumulate, 1);
      const auto data = tensor_loader(rows, {.batch_size = 4 / ranks / batches});
      Trainer trainer(quiet(
          {.accumulate_grad_batches = batches, .devices = ranks, .max_epochs = 1, .precision = precision}));
      const Metrics trained = trainer.fit(model, data).metrics;
      EXPECT_FLOAT_EQ(model.value(), 4);
      for (const Metrics& metrics : {trained, trainer.validate(model, data).metrics}) {
        for (const char* name : {"before", "after", "tokens"}) EXPECT_DOUBLE_EQ(metrics.at(name), 4) << name;
      }
    }
  }
}

TEST_F(LossWeights, AStepWithNothingInItChangesNothing) {
  for (const int ranks : {1, 2}) {
    TokenMean model;
    model.optimizers = [&](Context&) {
      return torch::optim::SGD(model.parameters(), torch::optim::SGDOptions(1).momentum(0.9));
    };
    Trainer trainer(quiet({.devices = ranks, .max_epochs = 1}));
    trainer.add<SpikeDetection>();
    trainer.fit(model, numbers({3, 3, 0, 0}, {.batch_size = 2 / ranks}));
    EXPECT_FLOAT_EQ(model.value(), 3);
  }
}

TEST_F(LossWeights, ANanThatIsLeftOutDoesNotCrossACollective) {
  Net model;
  model.between = [norm = model.register_module("norm", SyncBatchNorm(8))](const torch::Tensor& x) mutable {
    return norm->forward(x);
  };
  model.step = [&](const Example& batch, Context& ctx) {
    ctx.set_loss_weight(ctx.rank());
    return model.loss(batch) / ctx.rank();
  };
  Trainer(quiet({.devices = 2, .max_steps = 2})).fit(model, loader_of(16));
  EXPECT_TRUE(flat_weights(model).isfinite().all().item<bool>());
  EXPECT_FALSE(model.fc1->weight.equal(Net().fc1->weight));
}

TEST_F(LossWeights, ABadWeightIsRefused) {
  Adder model;
  Trainer trainer(quiet({.max_epochs = 1}));
  for (const double weight : {-1.0, std::nan("")}) {
    model.step = [&](const torch::Tensor&, Context& ctx) {
      return ctx.set_loss_weight(weight), torch::Tensor();
    };
    EXPECT_ERROR("set_loss_weight: the weight is", trainer.fit(model, ones()));
  }
  model.step = {};
  trainer.add<LambdaCallback>({.on_before_backward = [](Context& ctx) { ctx.set_loss_weight(2); }});
  EXPECT_ERROR("cannot be called from on_before_backward", trainer.fit(model, ones()));
}

struct TwoParts : Model<std::tuple<torch::Tensor, torch::Tensor>> {
  torch::Tensor w = register_parameter("w", torch::zeros({2}));
  std::int64_t seen = 0;
  TwoParts() { register_state("seen", seen); }

  torch::Tensor training_step(const Batch& batch, Context& /*ctx*/) override {
    return -(w[0] * std::get<0>(batch).mean()) - (w[1] * std::get<1>(batch).mean());
  }
  void validation_step(const Batch& batch, Context& ctx) override {
    ctx.log("second", std::get<1>(batch).mean());
  }
  void on_train_batch_end(Context& ctx) override {
    seen += std::llround(ctx.all_reduce(static_cast<double>(ctx.batch_size())));
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 1); }
};

TEST_F(LossWeights, CombinedPartsOfUnequalSizeEqualOneProcess) {
  const auto fit = [](CombineMode mode, const std::vector<double>& first, const std::vector<double>& second,
                      int ranks) {
    TwoParts model;
    const LoaderOptions each{.batch_size = 4 / ranks};
    const auto data = combined_loader(mode, numbers(first, each), numbers(second, each));
    const FitResult result = Trainer(quiet({.devices = ranks, .max_epochs = 1})).fit(model, data, data);
    return torch::cat({model.w.detach(), torch::tensor({result.metrics.at("second")})});
  };
  EXPECT_TRUE(
      fit(CombineMode::max_size_cycle, {1, 2, 6}, {2, 4, 6, 8}, 2).allclose(torch::tensor({3., 5., 5.})));
  for (const CombineMode mode : {CombineMode::max_size_cycle, CombineMode::min_size}) {
    for (const std::vector<double>& first : {std::vector<double>{7}, {1, 5}, {1, 2, 3, 4, 5, 9}}) {
      const std::vector<double> second = {2, 4, 6, 8, 1, 3, 9, 27, 5, 50};
      for (const int ranks : {2, 4}) {
        EXPECT_TRUE(fit(mode, first, second, ranks).allclose(fit(mode, first, second, 1)));
      }
    }
  }
}

TEST_F(LossWeights, CombinedStreamsThatNoWeightFitsAreRefused) {
  TwoParts model;
  const auto uneven = stream_loader([](StreamPosition& at) { return torch::ones({1 + at.rank}); });
  EXPECT_ERROR("no weight is right", Trainer(quiet({.devices = 2, .max_epochs = 1}))
                                         .fit(model, combined_loader(CombineMode::min_size, ones(), uneven)));
}

TEST_F(LossWeights, ACombinedLoaderGoesOnFromTheSameSampleOnOtherRanks) {
  for (const auto& [before, after] : {std::pair(1, 2), {2, 1}}) {
    fs::remove_all("runs");
    const auto data = combined_loader(CombineMode::max_size_cycle, ones(24, {.batch_size = 4}),
                                      ones(12, {.batch_size = 4}));
    TwoParts model;
    Trainer(logged({.devices = before, .max_steps = 2 / before})).fit(model, data);
    Trainer(logged({.devices = after, .max_epochs = 1})).fit(model, data, {.ckpt_path = "last"});
    EXPECT_EQ(model.seen, 24);
  }
}

TEST_F(LossWeights, ReadyMadeBatchesCountTheirRows) {
  const auto get = [](std::int64_t index) {
    return index == 0 ? torch::tensor({10.}) : torch::tensor({2., 2., 2.});
  };
  const auto data =
      dataset_loader(2, get, [](const std::vector<torch::Tensor>& all) { return torch::cat(all); });
  for (const int ranks : {1, 2}) {
    Adder model;
    const FitResult fit =
        Trainer(quiet({.accumulate_grad_batches = 2, .devices = ranks, .max_epochs = 1})).fit(model, data);
    EXPECT_DOUBLE_EQ(fit.metrics.at("x"), 4);
    EXPECT_FLOAT_EQ(model.value(), 4);
  }
  Adder model;  // Sequences that are stacked with time first are still one sample each.
  const auto sequences =
      dataset_loader(2, get, [](const std::vector<torch::Tensor>& all) { return torch::stack(all, 1); });
  EXPECT_DOUBLE_EQ(Trainer(quiet({.max_epochs = 1})).fit(model, sequences).metrics.at("x"), 6);
}

TEST_F(LossWeights, ASampleThatThrowsIsNamed) {
  struct Own : std::exception {};
  const auto get = [](std::int64_t index) {
    return index != 17 ? torch::ones({index == 5 ? 2 : 1}) : throw std::runtime_error("torn");
  };
  for (const int workers : {0, 2}) {
    Adder model;
    Trainer trainer(quiet({.max_epochs = 1}));
    EXPECT_ERROR("cannot get sample 17: torn",
                 trainer.fit(model, dataset_loader(20, get, {.num_workers = workers})));
    EXPECT_THROW(trainer.fit(model, dataset_loader(20, [](std::int64_t) -> torch::Tensor { throw Own(); })),
                 Own);
    EXPECT_EQ(said("cannot get sample 0"), workers == 0 ? 1 : 2);
    EXPECT_ERROR("of the samples 4, 5: collate",
                 trainer.fit(model, dataset_loader(20, get, {.batch_size = 2})));
  }
}

}  // namespace
}  // namespace fulmen::testing
