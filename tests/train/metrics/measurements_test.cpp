#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

// A metric counts only for the weights on which it was measured, and schedules count what really happens.
namespace fulmen::testing {
namespace {

using Measurements = Sandbox;
using Schedules = Sandbox;

/// The w in the best file, and the score that it claims.
std::pair<double, double> best_of(const FitResult& fit) {
  const CheckpointInfo best = fit.best.value_or(CheckpointInfo());
  return {read_state_dict(best.path)["w"].item<double>(), best.score};
}

TEST_F(Measurements, ARankedSaveWaitsForAFreshValue) {
  const auto fit = [](TrainerOptions options, ModelCheckpointOptions saving) {
    Adder model;
    Trainer trainer(quiet(std::move(options)));
    saving.monitor = minimize("score");
    trainer.add<ModelCheckpoint>(saving);
    return best_of(
        trainer.fit(model, ones(std::int64_t{4} * trainer.options().devices.count().value_or(1)), ones()));
  };
  EXPECT_EQ(fit({.max_epochs = 3}, {.every_n_train_steps = 6}), std::pair(8.0, 16.0));
  EXPECT_EQ(fit({.devices = 2, .max_epochs = 3}, {.every_n_train_steps = 2}), std::pair(4.0, 0.0));
  EXPECT_EQ(fit({.max_epochs = 3}, {.train_time_interval = std::chrono::nanoseconds(1)}),
            std::pair(4.0, 0.0));
  EXPECT_EQ(fit({.max_steps = 6}, {.save_top_k = -1}), std::pair(4.0, 0.0));
  EXPECT_EQ(files_in("runs/version_3/checkpoints").size(), 2);  // The end is scored too.
  EXPECT_EQ(fit({.max_epochs = 2, .val_check_interval = batches(3)}, {.save_on_train_epoch_end = true}),
            std::pair(7.0, 9.0));
}

TEST_F(Measurements, OneFromTheEndOfABatchIsFreshForThatStep) {
  Adder model;
  Trainer trainer(quiet({.devices = 2, .max_steps = 7}));
  trainer.add<LambdaCallback>(
      {.on_train_batch_end = [&](Context& ctx) { ctx.log("far", std::abs(model.value() - 4)); }});
  trainer.add<ModelCheckpoint>({.every_n_train_steps = 2, .monitor = minimize("far")});
  EXPECT_EQ(best_of(trainer.fit(model, ones(100))), std::pair(4.0, 0.0));
}

TEST_F(Measurements, AnAverageIsSavedAsItWasScored) {
  Adder model;
  Trainer trainer(quiet({.max_epochs = 3}));
  trainer.add<WeightAveraging>({.update_every_n_steps = 0});
  trainer.add<ModelCheckpoint>({.monitor = maximize("score")});
  EXPECT_EQ(best_of(trainer.fit(model, ones(), ones())), std::pair(8.0, 16.0));
}

double final_rate(const TrainerOptions& options, const std::shared_ptr<Scheduler>& scheduler,
                  const ScheduleOptions& timing) {
  Adder model;
  const auto optimizer = std::make_shared<torch::optim::SGD>(model.parameters(), 1);
  model.optimizers = [&](Context&) { return Optimizers(optimizer, scheduler, timing); };
  model.score = [](Context&) { return 1.0; };
  Trainer(logged(options)).fit(model, ones(), ones(), {.ckpt_path = options.run_name.empty() ? "" : "last"});
  return optimizer->param_groups()[0].options().get_lr();
}

std::shared_ptr<Scheduler> plateau(const char* name = "score") {
  return std::make_shared<ReduceLROnPlateau>(
      ReduceLROnPlateauOptions{.factor = 0.5, .monitor = minimize(name), .patience = 0});
}

TEST_F(Measurements, APlateauCountsEachOnce) {
  // After the epochs 2, 4 and 6, and at the end.
  EXPECT_EQ(final_rate({.check_val_every_n_epoch = 2, .max_epochs = 7}, plateau(), {}), 0.125);
  EXPECT_EQ(final_rate({.max_epochs = 3}, plateau(), {.interval = Interval::step}), 0.25);
  for (const auto& [epochs, rate] : {std::pair(5, 0.25), {7, 0.125}}) {
    EXPECT_EQ(
        final_rate({.check_val_every_n_epoch = 2, .max_epochs = epochs, .run_name = "legs"}, plateau(), {}),
        rate);
  }
  const auto warmup = std::make_shared<Warmup>(WarmupOptions{.start_factor = 0.5, .steps = 2}, plateau());
  EXPECT_EQ(final_rate({.max_steps = 3}, warmup, {.interval = Interval::step}), 1);
  EXPECT_ERROR("nothing logged \"scor\"",
               final_rate({.check_val_every_n_epoch = 2, .max_epochs = 7}, plateau("scor"), {}));
}

TEST_F(Measurements, EarlyStoppingCountsEachOnce) {
  Adder model;
  Trainer trainer(quiet({.check_val_every_n_epoch = 2, .max_epochs = 20}));
  trainer.add<EarlyStopping>({.check_on_train_epoch_end = true, .monitor = minimize("score"), .patience = 2});
  EXPECT_EQ(trainer.fit(model, ones(), ones()).current_epoch, 6);
}

TEST_F(Measurements, AFitThatEndsBeforeItsFirstValidationEndsWell) {
  const auto fit = [](const std::string& name, int sanity_steps, const auto& add) {
    Adder model;
    Trainer trainer(quiet({.max_steps = 3, .num_sanity_val_steps = sanity_steps}));
    add(trainer, name);
    return trainer.fit(model, ones(), ones());
  };
  const auto ranked = [](Trainer& t, const std::string& name) {
    t.add<ModelCheckpoint>({.monitor = minimize(name), .save_last = true});
  };
  const auto named = [](Trainer& t, const std::string& name) {
    t.add<ModelCheckpoint>({.filename = '{' + name + '}', .save_last = true});
  };
  const auto stopping = [](Trainer& t, const std::string& name) {
    t.add<EarlyStopping>({.monitor = minimize(name)});
  };
  for (const int sanity_steps : {0, 2}) {
    for (const FitResult& result : {fit("score", sanity_steps, ranked), fit("score", sanity_steps, named)}) {
      EXPECT_EQ(files_in(result.log_dir / "checkpoints").size(), 2);
      EXPECT_EQ(result.best.value_or(CheckpointInfo()).metrics.at("score"), 1);
    }
    EXPECT_EQ(fit("score", sanity_steps, stopping).global_step, 3);
  }
  EXPECT_ERROR("ModelCheckpoint: nothing logged \"scor\"", fit("scor", 2, ranked));
  EXPECT_ERROR("ModelCheckpoint: nothing logged \"scor\"", fit("scor", 2, named));
  EXPECT_ERROR("EarlyStopping: nothing logged \"scor\"", fit("scor", 2, stopping));
}

TEST_F(Schedules, AFrequencyCountsTheStepsOfTheWholeRun) {
  const auto halving = [] { return std::make_shared<ExponentialLR>(ExponentialLROptions{.gamma = 0.5}); };
  EXPECT_EQ(final_rate({.max_epochs = 5}, halving(), {.frequency = 6, .interval = Interval::step}), 0.125);
  EXPECT_EQ(final_rate({.accumulate_grad_batches = 3, .max_epochs = 3}, halving(),
                       {.frequency = 2, .interval = Interval::step}),
            0.125);
}

TEST_F(Schedules, TheEstimateKnowsOfAccumulationOrSaysThatItWasWrong) {
  Adder model;
  std::int64_t estimate = 0;
  model.optimizers = [&](Context& ctx) {
    estimate = ctx.estimated_stepping_batches();
    return torch::optim::SGD(model.parameters(), 1);
  };
  for (const int steps : {10, 100}) {
    Trainer trainer(logged({.max_epochs = 3, .max_steps = steps}));
    trainer.add<GradientAccumulationScheduler>({.scheduling = {{1, 2}, {2, 4}, {9, 1}}});
    EXPECT_EQ(trainer.fit(model, ones(8), {.ckpt_path = "last"}).global_step, std::min(steps, 14));
    EXPECT_EQ(estimate, std::min(steps, 14));
  }
  EXPECT_EQ(said("estimated_stepping_batches gave"), 0);
  Trainer trainer(quiet({.max_epochs = 2}));
  trainer.add<LambdaCallback>(
      {.on_train_epoch_end = [](Context& ctx) { ctx.set_accumulate_grad_batches(2); }});
  trainer.fit(model, ones(8));
  EXPECT_EQ(said("estimated_stepping_batches gave 16, but the fit has taken 12"), 1);
}

TEST_F(Schedules, FitsInARowDifferAndTheProgramRepeats) {
  const auto noise =
      dataset_loader(8, [](std::int64_t, at::Generator& generator) { return torch::rand({}, generator); },
                     {.shuffle = true});
  const auto program = [&](int ranks) {
    torch::manual_seed(3);
    std::vector<Value> fits;
    for (int i = 0; i < 2; ++i) {
      Adder model;
      std::vector<torch::Tensor> seen;
      model.register_state("seen", seen);
      model.step = [&](const torch::Tensor& x, Context& ctx) {
        return seen.push_back(ctx.batch_indices()), model.loss(x);
      };
      model.score = [](Context& ctx) { return ctx.batch<torch::Tensor>().item<double>(); };
      const FitResult fit = Trainer(quiet({.devices = ranks, .max_epochs = 1})).fit(model, noise, noise);
      EXPECT_EQ(Trainer(quiet({.devices = ranks})).validate(model, noise).metrics.at("score"),
                fit.metrics.at("score"));
      fits.insert(fits.end(), {to_value(seen), fit.metrics.at("x")});
    }
    EXPECT_NE(fits[0], fits[2]);
    EXPECT_NE(fits[1], fits[3]);
    return fits;
  };
  for (const int ranks : {1, 2}) EXPECT_EQ(program(ranks), program(ranks));
}

TEST_F(Measurements, ANameIsEitherANumberOrAMetric) {
  Net model;
  model.in_training = [](Context& ctx) {
    ctx.log("error", 1.0, {.on_epoch = true, .on_step = false});
    ctx.log("error", mean_absolute_error(torch::ones({2}), torch::zeros({2})));
  };
  EXPECT_ERROR("both as a number and as a Metric",
               Trainer(quiet({.max_epochs = 1})).fit(model, loader_of(8)));
}

TEST_F(Measurements, AStreamThatEndsBeforeItsEstimateIsReported) {
  Adder model;
  Trainer trainer(quiet({.max_epochs = 2, .max_steps = 100}));
  trainer.add<LambdaCallback>({.on_fit_start = [](Context& ctx) { ctx.estimated_stepping_batches(); }});
  trainer.fit(model, stream_of_ones(4));
  EXPECT_EQ(said("estimated_stepping_batches gave 100, but the fit has taken 8"), 1);
}

}  // namespace
}  // namespace fulmen::testing
