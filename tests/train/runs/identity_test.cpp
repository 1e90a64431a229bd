#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Identity = Sandbox;

struct Experiment {
  bool has_head = false;
  bool has_tanh = false;
  double label = 0;
  double rate = 1;
  std::string run_name = {};
  std::int64_t samples = 2;
  std::uint64_t seed = 0;
  double value = 1;

  void build(Adder& model) const {
    seed_everything(seed);
    model.save_hyperparameters(Value(Value::Dict{{"label", label}}));
    if (has_head) model.register_parameter("head", torch::zeros({2}));
    has_tanh ? void(model.register_module("layer", torch::nn::Tanh()))
             : void(model.register_module("layer", torch::nn::ReLU()));
    model.optimizers = [&](Context&) { return Optimizers(torch::optim::SGD(model.parameters(), rate)); };
  }

  /// Returns the run's name and its weight.
  std::pair<std::string, double> fit(int epochs, const std::string& remote = {}) const {
    Adder model;
    build(model);
    Trainer trainer(logged({.max_epochs = epochs, .remote_dir = remote, .run_name = run_name}));
    const FitResult result =
        trainer.fit(model, tensor_loader(torch::full({samples}, value)), {.ckpt_path = "last"});
    return {result.log_dir.filename(), model.value()};
  }

  double best_weight() const {
    Adder model;
    build(model);
    Trainer(quiet({})).validate(model, ones(), {.ckpt_path = "best"});
    return model.value();
  }
};

TEST_F(Identity, EachExperimentFindsItsOwnRunHereAndInTheCopy) {
  const std::vector<Experiment> all = {
      {}, {.has_head = true}, {.has_tanh = true}, {.label = 1}, {.samples = 3}, {.seed = 1}, {.value = 2}};
  const std::string remote = "file://" + fs::absolute("remote").string();
  for (const int epochs : {1, 2, 3}) {
    if (epochs == 3) fs::remove_all("runs");
    for (int number = 0; const Experiment& one : all) {
      EXPECT_EQ(one.fit(epochs, remote), std::pair(detail::concat("version_", number++),
                                                   one.value * static_cast<double>(epochs * one.samples)));
    }
  }
  EXPECT_EQ(said("resuming from"), 2 * all.size());
  EXPECT_EQ(said("hyperparameters.label was 0.0, and is now 1.0") + said("model.layers was"), 2);
}

TEST_F(Identity, AnEvaluationPrefersItsOwnRunAndNeverTakesAnotherModels) {
  Experiment().fit(1);
  Experiment{.label = 1}.fit(2);
  EXPECT_EQ(Experiment().best_weight(), 2);
  EXPECT_EQ(Experiment{.label = 2}.best_weight(), 4);
  EXPECT_EQ(said("hyperparameters.label was 1.0, and is now 2.0"), 1);
  EXPECT_ERROR("no run under \"runs\" is this one", Experiment{.has_tanh = true}.best_weight());
}

TEST_F(Identity, WhatShowsOnlyAfterSetupIsRefusedUnlessTheRunIsNamed) {
  Experiment().fit(2);
  const std::string index = read_text("runs/version_0/checkpoints.index");
  EXPECT_ERROR("optimizer.lr was 1.0, and is now 0.25", Experiment{.rate = 0.25}.fit(4));
  EXPECT_EQ(read_text("runs/version_0/checkpoints.index"), index);
  EXPECT_EQ((Experiment{.rate = 0.25, .run_name = "version_0"}.fit(4).second), 5);
  EXPECT_EQ(Experiment{.rate = 0.25}.fit(6).second, 6);
}

TEST_F(Identity, AnEvaluationGoesByTheSeedAndFoldsAreRunsOfTheirOwn) {
  Experiment{.seed = 1}.fit(1);
  Experiment{.seed = 2}.fit(2);
  EXPECT_EQ(Experiment{.seed = 1}.best_weight(), 2);
  for (const auto& half : random_split(tensor_loader(torch::arange(8.0)), {0.5, 0.5})) {
    Adder model;
    Trainer(logged({.max_epochs = 1})).fit(model, half, {.ckpt_path = "last"});
  }
  EXPECT_EQ(said("resuming from"), 0);
}

TEST_F(Identity, ScoresOnOtherValidationDataDoNotCompete) {
  const auto best_step = [](int epochs, double offset) {
    Adder model;
    model.score = [&](Context&) { return model.value() + offset; };
    Trainer trainer(logged({.max_epochs = epochs, .run_name = "run"}));
    trainer.add<ModelCheckpoint>({.monitor = minimize("score")});
    return trainer.fit(model, ones(2), tensor_loader(torch::full({1}, offset)), {.ckpt_path = "last"})
        .best.value_or(CheckpointInfo())
        .step;
  };
  EXPECT_EQ(best_step(2, 0), 2);
  EXPECT_EQ(best_step(4, 100), 6);
  EXPECT_EQ(best_step(5, 100), 6);
  EXPECT_TRUE(fs::exists("runs/run/checkpoints/epoch=0-step=2.ckpt"));
}

TEST_F(Identity, ABranchKeepsItsBestFileWhenItsRunDeletesThat) {
  const auto fit = [](const std::string& name, int epochs, double sign, const fs::path& from) {
    Adder model;
    model.score = [&](Context&) { return sign * model.value(); };
    Trainer trainer(logged({.max_epochs = epochs, .run_name = name}));
    trainer.add<ModelCheckpoint>({.monitor = maximize("score")});
    trainer.fit(model, ones(2), ones(), {.ckpt_path = from});
  };
  fit("run", 1, 1, "");
  fit("branch", 2, -1, "runs/run/checkpoints/epoch=0-step=2.ckpt");
  fit("run", 2, 1, "last");
  Adder model;
  Trainer(quiet({.run_name = "branch"})).validate(model, ones(), {.ckpt_path = "best"});
  EXPECT_EQ(model.value(), 2);
}

TEST_F(Identity, OtherWeightsScoresStayOutOfARunsRecord) {
  Adder trained;
  Trainer(logged({.max_epochs = 1, .run_name = "mine"})).fit(trained, ones(), ones());
  const std::string record = read_text("runs/mine/run.json") + read_text("runs/mine/metrics.csv");
  Adder untrained;
  Trainer(logged({.run_name = "mine"})).validate(untrained, ones());
  EXPECT_EQ(read_text("runs/mine/run.json") + read_text("runs/mine/metrics.csv"), record);
}

}  // namespace
}  // namespace fulmen::testing
