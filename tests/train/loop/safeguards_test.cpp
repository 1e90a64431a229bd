#include <csignal>

#include <fulmen/callbacks/every_n_steps.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

// Awkward orders of events, in which nothing may be lost and no rank may drift.
namespace fulmen::testing {
namespace {

using Safeguards = Sandbox;

std::map<fs::path, std::string> contents_under(const fs::path& folder) {
  std::map<fs::path, std::string> contents;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) contents[entry.path()] = read_text(entry.path());
  }
  return contents;
}

TEST_F(Safeguards, AFitThatFailsToStartLeavesLastAsItWas) {
  for (const char* name : {"", "named"}) {
    fs::remove_all("runs");
    Net model;
    Trainer trainer(logged({.max_epochs = 2, .run_name = name}));
    trainer.add<ModelCheckpoint>({});
    const fs::path folder = trainer.fit(model, loader_of(8)).log_dir;
    const auto before = contents_under(folder);
    save_weights(model, "weights.pt");
    EXPECT_ERROR("weights only", trainer.fit(model, loader_of(8), {.ckpt_path = "weights.pt"}));
    EXPECT_ERROR("val_check_interval", Trainer(logged({.run_name = name, .val_check_interval = batches(9)}))
                                           .fit(model, loader_of(8), loader_of(8)));
    EXPECT_EQ(contents_under(folder), before);
    model.in_training = [](Context&) { ADD_FAILURE() << "the run had ended"; };
    EXPECT_EQ(trainer.fit(model, loader_of(8), {.ckpt_path = "last"}).log_dir, folder);
  }
}

TEST_F(Safeguards, ABranchLeavesItsParentsFilesAlone) {
  for (const auto& [name, dirpath] : {std::pair("", "runs/shared"), std::pair("named", "")}) {
    fs::remove_all("runs");
    const auto fit = [&, run = name, folder = dirpath](const fs::path& from) {
      Net model;
      Trainer trainer(logged({.max_epochs = 5, .run_name = run}));
      const auto& saver = trainer.add<ModelCheckpoint>(
          {.dirpath = folder, .monitor = minimize("val_loss"), .save_last = true, .save_top_k = 3});
      model.optimizers = [&](Context&) { return torch::optim::SGD(model.parameters(), 0.01); };
      trainer.fit(model, loader_of(8), loader_of(8), {.ckpt_path = from});
      return std::next(saver.best_k_models().begin())->first.filename();
    };
    const fs::path middle = fit("");
    const auto before = contents_under("runs");
    fit((*name == '\0' ? "runs/shared" : "runs/named/checkpoints") / middle);
    const auto after = contents_under("runs");
    EXPECT_TRUE(std::ranges::includes(after, before));
    EXPECT_GT(after.size(), before.size());
  }
}

TEST_F(Safeguards, RangesOfUnequalLengthGiveOneSchedule) {
  struct Uneven : DataModule<> {
    Loader<Example> train_dataloader(Context& ctx) override {
      return range_loader(std::vector(ctx.rank() == 0 ? 10 : 8, samples(2)), {.per_rank = true});
    }
    Loaders<Example> val_dataloader(Context& /*ctx*/) override { return loader_of(4); }
  } data;
  Net model;
  model.in_training = [](Context& ctx) {
    require(ctx.estimated_stepping_batches() == 10, "the longest counts");
  };
  EXPECT_EQ(Trainer(quiet({.devices = 2, .max_epochs = 1, .val_check_interval = fraction(0.5)}))
                .fit(model, data)
                .global_step,
            10);
}

TEST_F(Safeguards, AFinishedStepperRunStaysFinished) {
  for (int again = 0; again < 2; ++again) {
    Net model;
    Trainer trainer(logged({.max_epochs = 2}));
    auto stepper = trainer.stepper(model, {.ckpt_path = "last"});
    for (; !stepper.should_stop(); stepper.end_epoch()) stepper.step(samples(4));
    EXPECT_EQ(stepper.finish().global_step, 2);
  }
}

TEST_F(Safeguards, ABackwardPassThatBypassesTheContextIsRefused) {
  Net model;
  model.automatic_optimization = false;
  model.step = [&](const Example& batch, Context& ctx) {
    ctx.backward(model.loss(batch));
    ctx.step(ctx.optimizers()[0]);
    model.loss(batch).backward();
    ctx.step(ctx.optimizers()[0]);
    return torch::Tensor();
  };
  EXPECT_ERROR("gradients that differ between ranks",
               Trainer(quiet({.devices = 2, .max_steps = 1})).fit(model, loader_of(8)));
}

TEST_F(Safeguards, ASignalDoesNotSwallowAStopRequestAndReachesTheProgramsHandler) {
  static std::atomic<int> handled = 0;
  const auto previous = std::signal(SIGTERM, [](int) { ++handled; });
  for (const StopReason reason : {StopReason::interrupted, StopReason::should_stop}) {
    Net model;
    Trainer trainer(logged({.max_epochs = 9}));
    trainer.add<LambdaCallback>({.on_train_batch_end = [](Context& ctx) {
      ctx.request_stop();
      std::raise(SIGTERM);
    }});
    const FitResult fit = trainer.fit(model, loader_of(40), {.ckpt_path = "last"});
    EXPECT_EQ(std::pair(fit.global_step, fit.stop_reason), std::pair(std::int64_t{1}, reason));
  }
  std::signal(SIGTERM, previous);
  EXPECT_EQ(handled, 1);
}

TEST_F(Safeguards, CallbacksSeeTheStepAtTheEndOfAStream) {
  Net model;
  int calls = 0;
  Trainer trainer(quiet({.accumulate_grad_batches = 2, .max_epochs = 1}));
  const auto& average = trainer.add<EMAWeightAveraging>();
  trainer.add<EveryNSteps>({.action = [&](Context&) { ++calls; }, .steps = 1});
  trainer.add<ModelCheckpoint>({.every_n_train_steps = 3});
  const FitResult fit = trainer.fit(model, stream_loader([](StreamPosition& at) {
                                      return at.batch_idx < 5 ? std::optional(samples(2)) : std::nullopt;
                                    }));
  EXPECT_EQ(std::tuple(average.updates(), calls, fit.best.has_value()), std::tuple(3, 3, true));
  EXPECT_ERROR("averages the weights already", trainer.add<WeightAveraging>());
}

TEST_F(Safeguards, ASubclassOfAdamResumes) {
  struct Own : torch::optim::Adam {
    using Adam::Adam;
  };
  std::array<Net, 3> models;
  for (std::size_t i = 0; Net& model : models) {
    model.optimizers = [&model](Context&) { return Own(model.parameters(), 0.1); };
    Trainer(logged({.max_steps = i == 1 ? 3 : 6}))
        .fit(model, loader_of(8), {.ckpt_path = i == 2 ? "last" : ""});
    ++i;
  }
  EXPECT_EQ(distance(models[2], models[0]), 0);
}

TEST_F(Safeguards, AnOptimizerThatCannotSaveFailsOnlyWhereItMust) {
  struct Forgetful : torch::optim::Optimizer {
    using Optimizer::Optimizer;
    torch::Tensor step(LossClosure /*closure*/) override {
      state()[this] = std::make_unique<torch::optim::OptimizerParamState>();
      return {};
    }
  };
  Net model;
  model.optimizers = [&](Context&) {
    return std::make_shared<Forgetful>(model.parameters(), std::make_unique<torch::optim::SGDOptions>(1));
  };
  EXPECT_EQ(Trainer(quiet({.max_steps = 1})).fit(model, loader_of(8)).global_step, 1);
  EXPECT_ERROR("Forgetful has state that no checkpoint would hold",
               Trainer(logged({.max_steps = 1})).fit(model, loader_of(8)));
}

TEST_F(Safeguards, LastHasWhatTheFinalHooksChanged) {
  Net model;
  Trainer trainer(quiet({.max_epochs = 1}));
  trainer.add<ModelPruning>();
  const auto& saver = trainer.add<ModelCheckpoint>({.every_n_train_steps = 2, .save_last = true});
  trainer.fit(model, loader_of(8));
  Net loaded;
  load_weights(loaded, saver.last_model_path());
  EXPECT_EQ(distance(loaded, model), 0);
}

TEST_F(Safeguards, AnAverageIsPrunedWhereverItIsSeen) {
  for (const bool after_validation : {false, true}) {
    Net model;
    model.register_parameter("tied", model.fc1->weight);
    Trainer trainer(logged({.max_epochs = 3}));
    trainer.add<EMAWeightAveraging>();
    const auto& pruning = trainer.add<ModelPruning>(
        {.parameter_names = {"tied"}, .prune_on_train_epoch_end = !after_validation});
    const auto pruned = [&](const torch::Tensor& weight) {
      return weight.masked_fill(pruning.masks().at("tied"), 0).eq(0).all().item<bool>();
    };
    model.in_evaluation = [&](Context&) { EXPECT_TRUE(pruned(model.fc1->weight)); };
    model.in_training = [&](Context& ctx) {
      EXPECT_TRUE(ctx.batch_idx() > 0 ||
                  model.fc1->weight.equal(Net().fc1->weight * pruning.masks().at("tied")));
    };
    const FitResult fit = trainer.fit(model, loader_of(8), loader_of(4));
    EXPECT_TRUE(pruned(read_state_dict(fit.best.value_or(CheckpointInfo()).path)["fc1.weight"]));
  }
}

TEST_F(Safeguards, ALegWithoutLoggersCostsNoRows) {
  Net model;
  const fs::path folder = Trainer(logged({.max_epochs = 2})).fit(model, loader_of(8)).log_dir;
  const std::string rows = read_text(folder / "metrics.csv");
  Trainer(logged({.logger = false, .max_epochs = 3})).fit(model, loader_of(8), {.ckpt_path = "last"});
  Trainer(logged({.max_epochs = 4})).fit(model, loader_of(8), {.ckpt_path = "last"});
  EXPECT_EQ(read_text(folder / "earlier/1/metrics.csv"), rows);
}

TEST_F(Safeguards, AConstantTargetHasNoSpread) {
  for (const float constant : {0.1F, 0.7F, 123.456F}) {
    const torch::Tensor target = torch::full({100}, constant);
    Metric total = r2_score(target + 1, target);
    for (int batch = 1; batch < 320; ++batch) {
      const Metric more = r2_score(target + 1, target);
      for (std::size_t i = 0; i < more.sums.size(); ++i) total.sums[i] += more.sums[i];
    }
    EXPECT_EQ(total.value().item<double>(), 0);
  }
}

TEST_F(Safeguards, AnAverageFollowsAReplacedParameter) {
  Net model;
  const torch::Tensor extra = model.register_parameter("extra", torch::ones({2}));
  Trainer trainer(logged({.max_epochs = 1}));
  trainer.add<EMAWeightAveraging>();
  trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context& ctx) {
    ctx.replace_parameter(extra, torch::ones({extra.size(0) + 1}));
  }});
  const FitResult fit = trainer.fit(model, loader_of(8), loader_of(4));
  EXPECT_EQ(read_state_dict(fit.best.value_or(CheckpointInfo()).path)["extra"].size(0), 4);
}

}  // namespace
}  // namespace fulmen::testing
