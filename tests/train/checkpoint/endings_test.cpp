#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

// However a fit ends, its training is in a file, and a score is that of its file's weights.
namespace fulmen::testing {
namespace {

using Endings = Sandbox;

/// The weight that an evaluation of `ckpt_path` gets.
double weight_at(const fs::path& ckpt_path) {
  Adder model;
  Trainer(quiet({})).validate(model, ones(), {.ckpt_path = ckpt_path});
  return model.value();
}

TEST_F(Endings, ALossThatIsNotFiniteNamesItsStepAndSpoilsNoFile) {
  for (const auto& [ranks, accumulate, spoiler] : {std::tuple(1, 1, NAN), {1, 2, INFINITY}, {2, 1, NAN}}) {
    fs::remove_all("runs");
    Adder model;
    model.step = [&, last = ranks - 1, bad = spoiler](const torch::Tensor& x, Context& ctx) {
      return model.loss(ctx.global_step() == 6 && ctx.rank() == last ? x * bad : x);
    };
    Trainer trainer(logged({.accumulate_grad_batches = accumulate, .devices = ranks, .max_epochs = 3}));
    EXPECT_ERROR("in step 7", trainer.fit(model, ones(std::int64_t{4} * ranks * accumulate)));
    EXPECT_TRUE(contains(read_text("runs/version_0/run.json"), "\"failed\""));
    EXPECT_EQ(weight_at("last"), 4);
  }
}

TEST_F(Endings, SoDoesAGradientOrABufferBehindAFiniteLoss) {
  for (const std::int64_t step : {6, 8}) {  // Within an epoch, and just before its checkpoint.
    Adder model;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      return model.loss(x) +
             (ctx.global_step() + 1 == step ? (model.w - model.w.detach()).sqrt() * 0 : torch::zeros({}));
    };
    Trainer trainer(logged({.max_epochs = 3}));
    trainer.add<OnExceptionCheckpoint>();
    EXPECT_ERROR(detail::concat("\"w\" is not finite after step ", step), trainer.fit(model, ones()));
    EXPECT_EQ(weight_at("last"), 4);
  }
  Adder model;
  const torch::Tensor mean = model.register_buffer("mean", torch::zeros({}));
  model.register_buffer("mask", torch::full({2}, -INFINITY));
  Trainer(quiet({.max_epochs = 1})).fit(model, ones());
  model.step = [&](const torch::Tensor& x, Context&) { return mean.fill_(NAN), model.loss(x); };
  EXPECT_ERROR("\"mean\" is not finite", Trainer(quiet({.max_epochs = 1})).fit(model, ones()));
}

TEST_F(Endings, ARateOfTwoKeepsTheLastFiniteCheckpoint) {
  Adder model;
  model.step = [&](const torch::Tensor& x, Context&) { return (model.w - x).square().mean(); };
  model.optimizers = [&](Context&) { return Optimizers(torch::optim::SGD(model.parameters(), 2)); };
  // After n steps, w - 1 = -(-3)^n. Its square overflows float32 at n = 41.
  EXPECT_ERROR("the loss is inf in step 42", Trainer(logged({.max_epochs = 50})).fit(model, ones()));
  EXPECT_NEAR(weight_at("last") / std::pow(3, 40), -1, 1e-5);
}

TEST_F(Endings, AStepperRefusesSuchAStepAndGoesOn) {
  const auto train = [](bool has_bad_batches) {
    torch::manual_seed(0);
    Net model;
    torch::nn::BatchNorm1d norm = model.register_module("norm", torch::nn::BatchNorm1d(8));
    model.between = [&](const torch::Tensor& x) { return norm(x); };
    model.dropout = 0.3;
    Trainer trainer(quiet({.accumulate_grad_batches = 2}));
    auto stepper = trainer.stepper(model);
    for (const Example& batch : loader_of(16).epoch()) {
      if (has_bad_batches) {
        EXPECT_THROW(stepper.step({batch.data * NAN, batch.target}), StepRefused);
      }
      stepper.step(batch);
    }
    return Value(Value::List{to_value(stepper.finish().metrics), flat_weights(model)});
  };
  EXPECT_EQ(train(true), train(false));
}

TEST_F(Endings, TheLastWeightsAreScoredAndSaved) {
  const ModelCheckpointOptions ranked{.monitor = minimize("score")};
  const std::vector<std::tuple<TrainerOptions, ModelCheckpointOptions, double>> cases = {
      {{.check_val_every_n_epoch = 5, .max_epochs = 9}, {}, 18},
      {{.check_val_every_n_epoch = 5, .devices = 2, .max_epochs = 9}, ranked, 9},
      {{.max_steps = 1}, ranked, 1},
      {{.max_epochs = 5}, ranked, 10},
      {{.max_epochs = 5}, {.every_n_epochs = 2}, 10},
      {{.max_steps = 7}, {.dirpath = "elsewhere", .every_n_train_steps = 5}, 7},
      {{.max_epochs = 5}, {.monitor = minimize("score"), .save_weights_only = true}, 10}};
  for (const auto& [options, saving, steps] : cases) {
    SCOPED_TRACE(steps);
    Adder model;
    Trainer trainer(logged(options));
    trainer.add<ModelCheckpoint>(saving);
    const FitResult fit = trainer.fit(model, ones(2), ones());
    EXPECT_EQ(fit.metrics.at("score"), std::pow(steps - 4, 2));
    EXPECT_EQ(weight_at("last"), steps);
    const CheckpointInfo best = fit.best.value_or(CheckpointInfo());
    EXPECT_EQ(best.metrics.at("score"), std::pow(weight_at(best.path) - 4, 2));
    EXPECT_EQ(weight_at("best"), weight_at(best.path));
  }
}

TEST_F(Endings, SoAreThoseOfAStepperAndOfAFitThatAnEpochsEndStops) {
  Adder model;
  Trainer trainer(logged({}));
  auto stepper = trainer.stepper(model);
  for (int step = 1; step <= 9; ++step) {
    stepper.step(torch::ones({1}));
    if (step == 5) stepper.validate(ones());
  }
  stepper.finish();
  EXPECT_EQ(weight_at("last"), 9);

  Adder stopped;
  Trainer stopping(logged({.check_val_every_n_epoch = 5, .max_epochs = 9}));
  stopping.add<LambdaCallback>({.on_train_epoch_end = [](Context& ctx) { ctx.request_stop(); }});
  EXPECT_EQ(stopping.fit(stopped, ones(3), ones()).metrics.at("score"), 1);
  EXPECT_EQ(weight_at("last"), 3);
}

TEST_F(Endings, ALongerRunReplacesTheFileOfItsEarlierEnd) {
  for (const int steps : {7, 10}) {
    Adder model;
    Trainer trainer(logged({.max_steps = steps}));
    trainer.add<ModelCheckpoint>({.every_n_train_steps = 5, .filename = "{step}"});
    trainer.fit(model, ones(), {.ckpt_path = "last"});
  }
  EXPECT_EQ(said("at step 7"), 1);
  EXPECT_EQ(files_in("runs/version_0/checkpoints"), std::set<std::string>{"step=10.ckpt"});
}

TEST_F(Endings, TheDefaultCheckpointAlsoKeepsTheBestOfEarlyStopping) {
  for (const int epochs : {3, 20}) {
    Adder model;
    Trainer trainer(logged({.max_epochs = epochs}));
    trainer.add<EarlyStopping>({.monitor = minimize("score"), .patience = 2});
    EXPECT_EQ(trainer.fit(model, ones(2), ones(), {.ckpt_path = "last"}).best.value_or(CheckpointInfo()).step,
              4);
  }
  EXPECT_EQ(std::pair(weight_at("best"), weight_at("last")), std::pair(4.0, 8.0));
  EXPECT_EQ(files_in("runs/version_0/checkpoints").size(), 2);
}

TEST_F(Endings, AScoreIsThatOfItsFilesWeightsWhateverChangesThem) {
  const Hook shrink = [](Context& ctx) { ctx.model().parameters()[0].data().mul_(0.5); };
  const std::vector<std::function<void(Trainer&)>> changes = {
      [](Trainer& t) { t.add<ModelPruning>({}); },
      [](Trainer& t) { t.add<ModelPruning>({.use_lottery_ticket_hypothesis = false}); },
      [](Trainer& t) { t.add<ModelPruning>({.prune_on_train_epoch_end = false}); },
      [](Trainer& t) { t.add<StochasticWeightAveraging>({.swa_epoch_start = 0, .swa_lr = 0.1}); },
      [&](Trainer& t) { t.add<LambdaCallback>({.on_train_epoch_end = shrink}); },
      [&](Trainer& t) { t.add<LambdaCallback>({.on_validation_epoch_end = shrink}); }};
  const std::vector<ModelCheckpointOptions> savings = {
      {},
      {.filename = "{val_loss:.6f}", .monitor = minimize("val_loss"), .save_top_k = -1},
      {.every_n_train_steps = 3, .filename = "{val_loss:.6f}", .save_top_k = -1}};
  const auto score_of = [](const fs::path& file) {
    Net model;
    return Trainer(quiet({})).validate(model, loader_of(7), {.ckpt_path = file}).metrics.at("val_loss");
  };
  int named_scores = 0;
  for (std::size_t number = 0; number < changes.size() * savings.size(); ++number) {
    SCOPED_TRACE(number);
    const std::size_t change = number / savings.size();
    Net model;
    Trainer trainer(
        logged({.max_epochs = 3, .val_check_interval = change == 3 ? fraction(0.5) : fraction(1)}));
    changes[change](trainer);
    trainer.add<ModelCheckpoint>(savings[number % savings.size()]);
    const FitResult fit = trainer.fit(model, loader_of(16), loader_of(7));
    // A hook that changes the weights in each validation leaves none that have been scored.
    if (change != 5) {
      EXPECT_NEAR(fit.metrics.at("val_loss"), score_of("last"), 1e-6);
    }
    const CheckpointInfo best = fit.best.value_or(CheckpointInfo());
    // Nor has the epoch's file a score, if a hook has changed the weights just before it.
    EXPECT_EQ(best.metrics.contains("val_loss"), change != 5 && number != 12);
    if (best.metrics.contains("val_loss")) {
      EXPECT_NEAR(best.metrics.at("val_loss"), score_of(best.path), 1e-6);
    }
    for (const std::string& name : files_in(fit.log_dir / "checkpoints")) {
      if (!name.starts_with("val_loss=")) continue;
      EXPECT_NEAR(std::stod(name.substr(9)), score_of(fit.log_dir / "checkpoints" / name), 1e-5) << name;
      ++named_scores;
    }
  }
  EXPECT_GE(named_scores, 25);
}

}  // namespace
}  // namespace fulmen::testing
