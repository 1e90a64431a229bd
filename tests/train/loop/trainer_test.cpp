#include <random>
#include <thread>

#include <fulmen/callbacks/chrome_trace.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/messages.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Training = Sandbox;
using namespace std::chrono_literals;

static_assert(!std::is_convertible_v<double, Count> && !std::is_convertible_v<double, Devices>);
static_assert(!std::is_copy_constructible_v<Net>);

TEST_F(Training, BadOptionsAreNamedAtOnce) {
  EXPECT_ERROR("accumulate_grad_batches is 0; it must be at least 1",
               Trainer({.accumulate_grad_batches = 0}));
  EXPECT_ERROR("accelerator is \"abacus\"", Trainer({.accelerator = "abacus"}));
  EXPECT_ERROR("devices is 0", Trainer({.devices = 0}));
  EXPECT_ERROR("gradient_clip_val is nan", Trainer({.gradient_clip_val = NAN}));
  EXPECT_ERROR("limit_val_batches is fraction(1.5)", Trainer({.limit_val_batches = fraction(1.5)}));
  EXPECT_ERROR("run_name is \"../x\"", Trainer({.run_name = "../x"}));
  EXPECT_ERROR("NODE_RANK is not set", Trainer({.num_nodes = 2}));
  EXPECT_ERROR("monitor is not set", EarlyStopping({}));
  EXPECT_ERROR("filename is \"{epoch\"", ModelCheckpoint({.filename = "{epoch"}));
  EXPECT_ERROR("\"q\" is not a format", ModelCheckpoint({.filename = "{epoch:q}"}));
  EXPECT_ERROR("t_max is 0", CosineAnnealingLR({}));
}

TEST_F(Training, BadModelsAndFoldersAreNamed) {
  Net model;
  Trainer trainer(quiet({.max_epochs = 1}));
  model.step = [&](const Example& batch, Context&) { return model.forward(batch.data); };
  EXPECT_ERROR("training_step returned float32[4, 3]; the loss must be a scalar",
               trainer.fit(model, loader_of(8)));
  model.step = [](const Example&, Context&) { return torch::ones({}); };
  EXPECT_ERROR("has no gradient", trainer.fit(model, loader_of(8)));
  EXPECT_ERROR("is an endless stream", trainer.validate(model, stream_loader([] { return samples(1); })));
  EXPECT_ERROR("is empty", trainer.validate(model, range_loader(std::vector<Example>())));
  Model<> bare;
  EXPECT_ERROR("has no configure_optimizers", trainer.fit(bare, loader_of(8)));
  write_text("file", "");
  EXPECT_ERROR("cannot create the folder \"file/runs\"",
               Trainer(logged({.default_root_dir = "file/runs"})).fit(model, loader_of(8)));
}

TEST_F(Training, StopReasonsAreSaidOnce) {
  Net model;
  model.in_training = [](Context&) { std::this_thread::sleep_for(1ms); };
  const FitResult fit = Trainer(quiet({.max_time = 20ms, .min_epochs = 1'000'000})).fit(model, loader_of(8));
  EXPECT_EQ(fit.stop_reason, StopReason::max_time);
  EXPECT_EQ(said("fit stopped: " + fit.stop_message), 1);
  set_message_level(MessageLevel::warning);
  Trainer(quiet({.max_epochs = 1})).fit(model, loader_of(8));
  EXPECT_EQ(said("max_epochs"), 0);
}

TEST_F(Training, EachFitIsANewRun) {
  Net model;
  Trainer trainer(logged({.max_epochs = 2}));
  const auto& stopping =
      trainer.add<EarlyStopping>({.min_delta = 100, .monitor = minimize("val_loss"), .patience = 2});
  for (const char* folder : {"version_0", "version_1"}) {
    const FitResult fit = trainer.fit(model, loader_of(8), loader_of(4));
    EXPECT_EQ(fit.global_step, 4);
    EXPECT_EQ(fit.log_dir.filename(), folder);
    EXPECT_EQ(stopping.wait_count(), 1);
  }
}

TEST_F(Training, ManualOptimizationCountsOneStepForAllOptimizers) {
  Net model;
  model.automatic_optimization = false;
  model.optimizers = [&](Context&) -> Optimizers {
    return {{torch::optim::SGD(model.fc1->parameters(), 0.1), StepLR({.gamma = 0.5})},
            torch::optim::Adam(model.fc2->parameters())};
  };
  model.step = [&](const Example& batch, Context& ctx) {
    ctx.backward(model.loss(batch));
    if (ctx.batch_idx() % 2 == 0) return torch::Tensor();
    ctx.step(ctx.optimizers()[0]);
    ctx.step(ctx.optimizers()[1]);
    ctx.optimizers().scheduler(0).step();
    ctx.log("lr", ctx.optimizers()[0].param_groups()[0].options().get_lr());
    return torch::Tensor();
  };
  const FitResult fit = Trainer(quiet({.max_epochs = 1})).fit(model, loader_of(24));
  EXPECT_EQ(fit.global_step, 3);
  EXPECT_EQ(fit.metrics.at("lr"), 0.0125);
}

TEST_F(Training, LbfgsMatchesAHandLoop) {
  Net by_hand;
  torch::optim::LBFGS optimizer(by_hand.parameters(), 0.5);
  optimizer.step([&] {
    optimizer.zero_grad();
    torch::Tensor loss = by_hand.loss(samples(16));
    loss.backward();
    return loss;
  });
  Net model;
  model.optimizers = [&](Context&) { return torch::optim::LBFGS(model.parameters(), 0.5); };
  Trainer(quiet({.max_epochs = 1, .tuned_kernels = false})).fit(model, loader_of(16, {.batch_size = 16}));
  EXPECT_EQ(distance(model, by_hand), 0);
}

TEST_F(Training, SchedulesHaveTheirValues) {
  const auto rates = [](auto scheduler) {
    torch::optim::SGD optimizer(std::vector{torch::ones({})}, 8);
    scheduler.attach(optimizer);
    std::vector<double> seen;
    for (; seen.size() < 5; scheduler.step()) seen.push_back(optimizer.param_groups()[0].options().get_lr());
    return seen;
  };
  EXPECT_EQ(rates(MultiStepLR({.gamma = 0.5, .milestones = {1, 3}})), (std::vector<double>{8, 4, 4, 2, 2}));
  EXPECT_EQ(rates(LambdaLR([](std::int64_t step) { return static_cast<double>(step); })),
            (std::vector<double>{0, 8, 16, 24, 32}));
  EXPECT_EQ(rates(Warmup({.start_factor = 0.5, .steps = 2}, ExponentialLR({.gamma = 0.5}))),
            (std::vector<double>{4, 6, 8, 4, 2}));
}

TEST_F(Training, SeveralLoadersAndReductions) {
  Net model;
  model.in_evaluation = [](Context& ctx) {
    const auto index = static_cast<double>(ctx.batch_idx());
    ctx.log("mean", index);
    ctx.log("sum", index, {.add_dataloader_idx = false, .reduce_fx = Reduce::sum});
    ctx.log("max", index, {.on_step = true, .reduce_fx = Reduce::max});
    ctx.collect("index", ctx.batch_indices());
  };
  const EvalResult result = Trainer(quiet({})).test(model, {loader_of(5), loader_of(12)});
  EXPECT_EQ(result.metrics.at("mean/dataloader_idx_0"), 0.2);
  EXPECT_EQ(result.metrics.at("max_epoch/dataloader_idx_1"), 2);
  EXPECT_EQ(result.metrics.at("sum"), 4);
  EXPECT_TRUE(result.outputs.at("index/dataloader_idx_1").equal(torch::arange(12)));
  EXPECT_ERROR("nothing logged \"mean\"; logged so far: max", result.metrics.at("mean"));
}

TEST_F(Training, LoggingDoesNotReadTheDevice) {
  Net model;
  // A meta tensor has no value, so reading it throws.
  model.in_training = [](Context& ctx) { ctx.log("far", torch::ones({}, torch::kMeta), {.on_epoch = true}); };
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(model);
  for (int i = 0; i < 3; ++i) stepper.step(samples(4));
  EXPECT_ERROR("meta", stepper.callback_metrics());
}

TEST_F(Training, DebuggingOptions) {
  Net model;
  std::vector<std::int64_t> seen;
  model.in_training = [&](Context& ctx) { seen.push_back(ctx.batch_indices().item<std::int64_t>()); };
  Trainer(quiet({.max_epochs = 2, .overfit_batches = batches(2)}))
      .fit(model, loader_of(50, {.shuffle = true}));
  EXPECT_EQ(seen, (std::vector<std::int64_t>{0, 1, 0, 1}));
  EXPECT_EQ(Trainer(logged({.fast_dev_run = 3})).fit(model, loader_of(50, {}), loader_of(8)).global_step, 3);
  EXPECT_TRUE(files_in(".").empty());
  model.step = [&](const Example&, Context&) { return (model.fc1->bias * 0).sqrt().sum() * 0; };
  EXPECT_ERROR("returned nan",
               Trainer(quiet({.detect_anomaly = true, .max_steps = 1})).fit(model, loader_of(1, {})));
}

TEST_F(Training, EvaluationLeavesModesAndTheSanityCheckLeavesNoTrace) {
  std::array<Net, 2> models;
  for (int steps = 0; Net& model : models) {
    seed_everything(0);
    model.dropout = 0.5;
    model.fc2->eval();
    model.in_evaluation = [&](Context&) {
      require(!model.is_training() && !torch::rand({}, torch::requires_grad()).exp().requires_grad(), "eval");
    };
    Trainer(quiet({.max_epochs = 1, .num_sanity_val_steps = steps++})).fit(model, loader_of(8), loader_of(8));
    EXPECT_TRUE(model.fc1->is_training() && !model.fc2->is_training());
  }
  EXPECT_EQ(distance(models[0], models[1]), 0);
}

TEST_F(Training, Precisions) {
  Net plain;
  Trainer(quiet({.max_epochs = 2})).fit(plain, loader_of(16));
  for (const auto& [precision, type] :
       std::map<Precision, at::ScalarType>{{Precision::fp64, at::kDouble},
                                           {Precision::bf16_true, at::kBFloat16},
                                           {Precision::bf16_mixed, at::kBFloat16}}) {
    Net model;
    model.between = [&, wanted = type](const torch::Tensor& x) {
      EXPECT_EQ(x.scalar_type(), wanted);
      return x;
    };
    Trainer(quiet({.max_epochs = 2, .precision = precision})).fit(model, loader_of(16));
    EXPECT_LT(distance(model, plain), 0.05);
  }
}

TEST_F(Training, TheScalerUnscalesBeforeClippingSkipsTogetherAndIsSaved) {
  const auto fit = [](Net& model, Precision precision, int steps) {
    model.step = [&model, precision](const Example& batch, Context& ctx) {
      const bool bad = ctx.global_step() == 1;
      if (bad && precision == Precision::fp32) return torch::Tensor();
      return model.loss(batch) * (bad && ctx.rank() == 1 ? 1e30 : 0.1);
    };
    return Trainer(logged({.devices = 2,
                           .gradient_clip_val = 0.05,
                           .max_steps = steps,
                           .precision = precision,
                           .run_name = detail::concat(static_cast<int>(precision))}))
        .fit(model, loader_of(64), {.ckpt_path = "last"});
  };
  Net plain;
  Net model;
  fit(plain, Precision::fp32, 5);
  fit(model, Precision::fp16_mixed, 3);
  const Value scaler =
      read_checkpoint(fit(model, Precision::fp16_mixed, 5).best.value_or(CheckpointInfo()).path)
          .at("MixedPrecision");
  EXPECT_LT(distance(model, plain), 1e-4);
  EXPECT_EQ(scaler.at("scale"), Value(32768.0));
  EXPECT_EQ(scaler.at("_growth_tracker"), Value(3));
}

TEST_F(Training, ADataModuleIsAskedAgainEveryNEpochs) {
  struct Growing : DataModule<> {
    Loader<Example> train_dataloader(Context& ctx) override { return loader_of(ctx.current_epoch() + 1, {}); }
  } data;
  Net model;
  EXPECT_EQ(
      Trainer(logged({.max_epochs = 3, .reload_dataloaders_every_n_epochs = 2})).fit(model, data).global_step,
      1 + 1 + 3);
  EXPECT_EQ(Trainer(logged({.max_epochs = 5, .reload_dataloaders_every_n_epochs = 2}))
                .fit(model, data, {.ckpt_path = "last"})
                .global_step,
            5 + 3 + 5);
  EXPECT_ERROR("there is no test loader", Trainer(quiet({})).test(model, data));
}

TEST_F(Training, TheProfilerNamesASlowLoader) {
  Net model;
  const auto slow = stream_loader([] {
    std::this_thread::sleep_for(50ms);
    return samples(2);
  });
  Trainer trainer(logged({.log_every_n_steps = 2, .max_steps = 12, .profiler = true}));
  trainer.add<ThroughputMonitor>();
  trainer.add<DeviceStatsMonitor>();
  trainer.add<ChromeTrace>();
  const FitResult fit = trainer.fit(model, slow);
  for (const char* part : {"data", "forward", "backward", "optimizer", "ThroughputMonitor"}) {
    EXPECT_GT(fit.profile.at(part), 0);
  }
  EXPECT_EQ(said("The loader is the bottleneck"), 1);
  EXPECT_NEAR(fit.metrics.at("throughput/samples_per_second"),
              2 * fit.metrics.at("throughput/batches_per_second"), 1e-9);
  EXPECT_GT(fit.metrics.at("device/memory_mb"), 1);
  EXPECT_TRUE(contains(read_text(fit.log_dir / "trace.json"), "aten::addmm"));
}

}  // namespace
}  // namespace fulmen::testing
