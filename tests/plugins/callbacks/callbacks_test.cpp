#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/every_n_steps.h>
#include <fulmen/callbacks/finetuning.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/callbacks/prediction_writer.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/tuner/tuner.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Toolbox = Sandbox;

double zero_share(const torch::Tensor& tensor) {
  return tensor.eq(0).to(torch::kDouble).mean().item<double>();
}

TEST_F(Toolbox, BadArgumentsAreRefusedWhenBuilt) {
  EXPECT_ERROR("amount is 1.5", ModelPruning({.amount = 1.5}));
  EXPECT_ERROR("set pruning_dim", ModelPruning({.pruning_fn = PruningFn::random_structured}));
  EXPECT_ERROR("set pruning_norm", ModelPruning({.pruning_dim = 0, .pruning_fn = PruningFn::ln_structured}));
  EXPECT_ERROR("decay is 2", EMAWeightAveraging({.decay = 2}));
  EXPECT_ERROR("swa_lr is 0", StochasticWeightAveraging({.swa_epoch_start = 1}));
  EXPECT_ERROR("batches is 0", GradientAccumulationScheduler({.scheduling = {{1, 0}}}));
  EXPECT_ERROR("steps is 0", EveryNSteps({}));
  EXPECT_ERROR("window is 0", SpikeDetection({.window = 0}));
  EXPECT_ERROR("growth is 0", BackboneFinetuning({.growth = 0}));
  EXPECT_ERROR("either dirpath or write", PredictionWriter({}));
}

TEST_F(Toolbox, HalvingThriceLeavesAnEighth) {
  for (const auto& [ranks, first_part] :
       {std::pair(1, 3), std::pair(1, 1), std::pair(2, 3), std::pair(2, 2)}) {
    fs::remove_all("runs");
    for (const int epochs : {first_part, 3}) {
      Net model;
      model.optimizers = [&](Context&) {
        return torch::optim::SGD(model.parameters(),
                                 torch::optim::SGDOptions(0.1).momentum(0.9).weight_decay(0.1));
      };
      Trainer trainer(logged({.devices = ranks, .max_epochs = epochs}));
      const auto& pruning =
          trainer.add<ModelPruning>({.parameter_names = {"weight"}, .use_lottery_ticket_hypothesis = false});
      trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context& ctx) {
        require_agreement(ctx, to_value(pruning.masks()));
        require(model.fc1->weight.ne(0).equal(pruning.masks().at("fc1.weight")), "pruned weights are zero");
      }});
      const FitResult fit = trainer.fit(model, loader_of(16), {.ckpt_path = "last"});
      Net plain;
      load_weights(plain, fit.best.value_or(CheckpointInfo()).path);
      EXPECT_EQ(distance(plain, model), 0);
      EXPECT_EQ(zero_share(torch::cat({plain.fc1->weight.flatten(), plain.fc2->weight.flatten()})),
                1 - std::pow(0.5, epochs));
      EXPECT_EQ(contains(pruning.report(), "87.5%"), epochs == 3);
    }
  }
}

TEST_F(Toolbox, PruningRewindsInEveryRoundAndCanOutlastTheFit) {
  Net model;
  Trainer trainer(quiet({.max_epochs = 2}));
  const auto& pruning = trainer.add<ModelPruning>(
      {.amount = [](std::int64_t epoch) { return epoch + 2; },
       .make_pruning_permanent = false,
       .score = [](const std::string&,
                   const torch::Tensor& p) { return torch::arange(p.numel()).view(p.sizes()); },
       .select = [](const std::string& name, const torch::Tensor&) { return name == "fc2.weight"; }});
  trainer.add<ModelCheckpoint>({.monitor = minimize("val_loss")});
  const torch::Tensor first = Net().fc2->weight.flatten();
  torch::Tensor rewound;
  model.in_training = [&](Context& ctx) {
    if (ctx.global_step() == 2) rewound = model.fc2->weight.detach().flatten().clone();
  };
  trainer.fit(model, loader_of(8), loader_of(4));
  EXPECT_TRUE(rewound.equal(first * torch::arange(24).ge(2)));
  EXPECT_TRUE(model.fc2->weight.flatten().ne(0).equal(torch::arange(24).ge(5)));
  EXPECT_TRUE(model.fc2->weight.flatten().ne(first).all().item<bool>())
      << "the fit has ended on untrained weights";
  trainer.fit(model, loader_of(8), loader_of(4));
  EXPECT_TRUE(pruning.masks().at("fc2.weight").flatten().equal(torch::arange(24).ge(10)));
}

TEST_F(Toolbox, RandomStructuredPruningTakesWholeRows) {
  Net model;
  Trainer trainer(quiet({.devices = 2, .max_epochs = 2}));
  trainer.add<ModelPruning>(
      {.parameter_names = {"fc1.weight"}, .pruning_dim = 0, .pruning_fn = PruningFn::random_structured});
  trainer.fit(model, loader_of(8));
  EXPECT_EQ(zero_share(model.fc1->weight.abs().sum(1)), 0.75);
  EXPECT_EQ(zero_share(model.fc1->weight), 0.75);
}

TEST_F(Toolbox, FinetuningAccumulationAndRates) {
  Net model;
  Trainer trainer(quiet({.max_epochs = 3}));
  trainer.add<BackboneFinetuning>({.backbone = "fc1", .unfreeze_backbone_at_epoch = 1});
  trainer.add<GradientAccumulationScheduler>({.scheduling = {{1, 2}, {2, 4}}});
  trainer.add<LearningRateMonitor>();
  trainer.add<LambdaCallback>({.on_train_epoch_end = [&](Context& ctx) {
    EXPECT_EQ(model.fc1->weight.equal(Net().fc1->weight), ctx.current_epoch() == 0);
  }});
  const FitResult fit = trainer.fit(model, loader_of(16));
  EXPECT_EQ(fit.global_step, 4 + 2 + 1);
  EXPECT_DOUBLE_EQ(fit.metrics.at("lr/group1"), 0.2 * fit.metrics.at("lr/group0"));
}

TEST_F(Toolbox, ABadLossOnOneRankStopsAllBeforeTheStep) {
  for (const double factor : {std::nan(""), 1e4}) {
    Net model;
    model.step = [&](const Example& batch, Context& ctx) {
      return model.loss(batch) * (ctx.rank() == 1 && ctx.batch_idx() == 2 ? factor : 1);
    };
    Trainer trainer(quiet({.devices = 2, .max_epochs = 1}));
    trainer.add<SpikeDetection>();
    trainer.add<LambdaCallback>(
        {.on_before_optimizer_step = [](Context& ctx) { require(ctx.batch_idx() < 2, "no step follows"); }});
    EXPECT_ERROR(std::isnan(factor) ? "the loss is nan in step 3"
                                    : "every rank failed in on_after_backward: SpikeDetection",
                 trainer.fit(model, loader_of(40)));
  }
}

TEST_F(Toolbox, PredictionsStreamOutWithTheirIndices) {
  Net model;
  Trainer trainer(quiet({.devices = 2}));
  trainer.add<PredictionWriter>({.dirpath = "out"});
  EXPECT_TRUE(trainer.predict(model, loader_of(11)).outputs.empty());
  const torch::Tensor all = torch::zeros({11, 3});
  for (const std::string& name : files_in("out")) {
    const StateDict part = read_state_dict("out/" + name);
    all.index_add_(0, part["indices"], part["y"]);
  }
  EXPECT_TRUE(all.allclose(model.forward(samples(11).data), 0, 1e-6));
  EXPECT_ERROR("holds predictions already", trainer.predict(model, loader_of(11)));
}

TEST_F(Toolbox, TheFindersLeaveTheModelAsItWas) {
  Net model;
  std::int64_t steps = 0;
  model.register_state("steps", steps);
  model.in_training = [&](Context& ctx) {
    ++steps;
    if (ctx.batch_size() > 45) torch::empty({std::int64_t{1} << 60U}, torch::kByte);
  };
  const Trainer trainer(logged({}));
  const LrFindResult sweep = lr_find(trainer, model, loader_of(40, {.batch_size = 40}), {.max_lr = 100});
  EXPECT_LT(sweep.rates.size(), 100);
  EXPECT_TRUE(sweep.suggestion > 1e-3 && sweep.suggestion < 10) << sweep.suggestion.value_or(0);
  const auto make = [](std::int64_t size) { return loader_of(500, {.batch_size = size}); };
  EXPECT_EQ(scale_batch_size(trainer, model, make), 32);
  EXPECT_EQ(scale_batch_size(trainer, model, make, {.bisect = true}), 45);
  EXPECT_EQ(distance(model, Net()), 0);
  EXPECT_EQ(steps, 0);
  EXPECT_TRUE(files_in(".").empty());
}

}  // namespace
}  // namespace fulmen::testing
