#include <torch/csrc/autograd/function_hook.h>

#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/finetuning.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/tuner/tuner.h>

#include "support/support.h"

// Each distinct parameter is treated once, and all are saved.
namespace fulmen::testing {
namespace {

using Parameters = Sandbox;

TEST_F(Parameters, ATiedOneIsSteppedAndClippedOnce) {
  for (const int ranks : {1, 2}) {
    for (const bool fused : {true, false}) {
      for (const Precision precision : {Precision::fp32, Precision::fp16_mixed}) {
        Adder model;
        model.register_parameter("again", model.w);
        Trainer trainer(quiet({.devices = ranks,
                               .fused_optimizers = fused,
                               .gradient_clip_val = 1.2,
                               .max_steps = 1,
                               .precision = precision}));
        trainer.fit(model, ones());
        EXPECT_FLOAT_EQ(model.value(), 1);
      }
    }
  }
}

TEST_F(Parameters, OneInTwoGroupsOrAddedAgainIsSteppedOnce) {
  Adder model;
  model.optimizers = [&](Context&) {
    return torch::optim::SGD(std::vector<torch::optim::OptimizerParamGroup>{{{model.w}}, {{model.w}}}, 1);
  };
  Trainer trainer(quiet({.max_epochs = 2}));
  trainer.add<LambdaCallback>(
      {.on_train_epoch_end = [&](Context& ctx) { ctx.optimizers()[0].add_param_group({{model.w}}); }});
  trainer.fit(model, ones());
  EXPECT_EQ(model.value(), 8);
  EXPECT_EQ(said("it is stepped once"), 2);
}

TEST_F(Parameters, AnOldCheckpointThatListsOneTwiceResumes) {
  const auto fit = [](int steps, const fs::path& from) {
    Adder model;
    model.register_parameter("again", model.w);
    const FitResult result = Trainer(logged({.max_steps = steps})).fit(model, ones(), {.ckpt_path = from});
    return std::pair(model.value(), result.best.value_or(CheckpointInfo()).path);
  };
  Value saved = read_checkpoint(fit(4, "").second);
  Value optimizer = saved.at("optimizer_states").as_list()[0];
  Value group = optimizer.at("param_groups").as_list()[0];
  EXPECT_EQ(std::exchange(group["params"], Value::List{0, 1}), Value(Value::List{0}));
  optimizer["param_groups"] = Value::List{group};
  saved["optimizer_states"] = Value::List{optimizer};
  write_checkpoint(saved, "old.ckpt");
  EXPECT_EQ(fit(8, "old.ckpt").first, 8);
}

/// Trains a tensor that it has not registered.
struct Outsider : Adder {
  Outsider() {
    step = [this](const torch::Tensor& x, Context&) { return loss(x) - (free * x).mean(); };
    optimizers = [this](Context&) { return torch::optim::SGD(std::vector{w, free}, 1); };
  }
  torch::Tensor free = torch::zeros({}, torch::requires_grad());
};

TEST_F(Parameters, OneThatOnlyTheOptimizerHoldsIsSavedSharedAndPutBack) {
  for (const int steps : {4, 8}) {
    Outsider model;
    Trainer(logged({.max_steps = steps})).fit(model, ones(), {.ckpt_path = "last"});
    EXPECT_EQ(model.free.item<double>(), steps);
  }
  Outsider model;
  Trainer(quiet({})).validate(model, ones(), {.ckpt_path = "last"});
  EXPECT_EQ(said("which only a fit restores"), 1);
  lr_find(Trainer(quiet({})), model, ones(), {.num_training = 3});
  EXPECT_EQ(model.free.item<double>(), 0);

  Trainer trainer(quiet({.devices = 2, .max_steps = 1}));
  trainer.add<LambdaCallback>(
      {.on_train_end = [&](Context& ctx) { require_agreement(ctx, model.free.detach()); },
       .setup = [&](Context& ctx) { model.free.data().fill_(ctx.rank()); }});
  trainer.fit(model, ones());
  EXPECT_EQ(said("ddp_spawn cannot hand back"), 1);
}

TEST_F(Parameters, ALayerThatIsNeverTrainedIsNamed) {
  Net model;
  model.step = [&](const Example& batch, Context&) {  // Inputs that need gradients are no such thing.
    batch.data.requires_grad_();
    return model.loss({batch.data + torch::zeros({4}, torch::requires_grad()), batch.target});
  };
  Trainer(quiet({.max_epochs = 2})).fit(model, loader_of(16));
  EXPECT_EQ(said("never trained"), 0);

  torch::nn::Linear forgotten(8, 8);
  model.between = [&](const torch::Tensor& x) { return forgotten(x); };
  Trainer(quiet({.max_steps = 1})).fit(model, loader_of(16));
  EXPECT_EQ(said("an unregistered float32[8, 8]"), 1);

  model.between = {};
  model.optimizers = [&](Context&) { return torch::optim::SGD(model.fc2->parameters(), 0.1); };
  Trainer(quiet({.devices = 2, .max_epochs = 2})).fit(model, loader_of(16));
  EXPECT_EQ(said("fc1.weight"), 1);
}

TEST_F(Parameters, AUsersGradientHookOutlastsTheRanks) {
  struct Counting : torch::autograd::PostAccumulateGradHook {
    explicit Counting(int& counter) : calls(counter) {}
    void operator()(const torch::Tensor& /*parameter*/) override { ++calls; }
    int& calls;
  };
  Adder model;
  int calls = 0;
  model.register_state("calls", calls);
  torch::autograd::impl::set_post_acc_grad_hooks(model.w, std::make_unique<Counting>(calls));
  Trainer(quiet({.devices = 2, .max_epochs = 2})).fit(model, ones(8));
  EXPECT_EQ(calls, 8);
  EXPECT_EQ(model.value(), 8);
}

TEST_F(Parameters, EveryCallbackWorksWithEveryOptimizer) {
  const std::map<std::string, std::function<void(Trainer&)>> callbacks = {
      {"accumulation", [](Trainer& t) { t.add<GradientAccumulationScheduler>({.scheduling = {{1, 2}}}); }},
      {"ema", [](Trainer& t) { t.add<EMAWeightAveraging>({.decay = 0.5}); }},
      {"finetuning",
       [](Trainer& t) { t.add<BackboneFinetuning>({.backbone = "fc1", .unfreeze_backbone_at_epoch = 1}); }},
      {"finetuning, left out",
       [](Trainer& t) { t.add<BackboneFinetuning>({.backbone = "fc1", .unfreeze_backbone_at_epoch = 1}); }},
      {"pruning",
       [](Trainer& t) {
         t.add<ModelPruning>(
             {.amount = 0.1, .parameter_names = {"weight"}, .use_lottery_ticket_hypothesis = false});
       }},
      {"swa", [](Trainer& t) { t.add<StochasticWeightAveraging>({.swa_epoch_start = 1, .swa_lr = 0.01}); }},
      {"watchers", [](Trainer& t) {
         t.add<DeviceStatsMonitor>();
         t.add<EarlyStopping>({.monitor = minimize("val_loss"), .patience = 9});
         t.add<LearningRateMonitor>();
         t.add<OnExceptionCheckpoint>();
         t.add<SpikeDetection>({.rtol = 100});
         t.add<ThroughputMonitor>();
       }}};
  for (const std::string optimizer : optimizer_names) {
    for (const auto& callback : callbacks) {
      const std::string name = optimizer + ' ' + callback.first;
      SCOPED_TRACE(name);
      const auto fit = [&](const std::string& run, int epochs) {
        Net model;
        const torch::nn::BatchNorm1d norm = model.fc1->register_module("norm", torch::nn::BatchNorm1d(8));
        model.between = [&](const torch::Tensor& x) { return norm.ptr()->forward(x); };
        model.optimizers = [&](Context&) {
          return Optimizers(optimizer_named(
              optimizer, name.ends_with("left out") ? model.fc2->parameters() : model.parameters(), 0.01));
        };
        Trainer trainer(logged({.logger = false, .max_epochs = epochs, .run_name = name + run}));
        callback.second(trainer);
        trainer.fit(model, loader_of(8), loader_of(4), {.ckpt_path = "last"});
        EXPECT_TRUE(norm->bias.ne(0).any().item<bool>() && !model.fc1->weight.equal(Net().fc1->weight));
        return flat_weights(model);
      };
      if (name.starts_with("LBFGS accumulation") || name.starts_with("LBFGS finetuning")) {
        EXPECT_ERROR("LBFGS", fit("whole", 3));
        continue;
      }
      fit("parts", 2);
      EXPECT_TRUE(fit("parts", 3).equal(fit("whole", 3)));
    }
  }
  EXPECT_EQ(said("never trained"), 0);
}

/// Like SAM, it steps on the gradient of a second pass.
struct TwoPasses : torch::optim::SGD {
  using SGD::SGD;
  torch::Tensor step(LossClosure closure) override {
    closure();
    closure();
    return SGD::step(nullptr);
  }
};

TEST_F(Parameters, TheScaleNeverReachesAnOptimizerThatAsksTwice) {
  for (const bool automatic : {true, false}) {
    Adder model;
    model.automatic_optimization = automatic;
    model.optimizers = [&](Context&) { return std::make_shared<TwoPasses>(model.parameters(), 1); };
    int passes = 0;
    // The second pass overflows at the first scale.
    const auto loss = [&](const torch::Tensor& x) {
      return ++passes == 1 ? model.loss(x) : model.loss(x).to(torch::kHalf);
    };
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      if (automatic) return loss(x);
      ctx.step(ctx.optimizers()[0], [&] {
        model.zero_grad();
        torch::Tensor value = loss(x);
        ctx.backward(value);
        return value;
      });
      return torch::Tensor();
    };
    Trainer(quiet({.max_steps = 1, .precision = Precision::fp16_mixed})).fit(model, ones());
    EXPECT_EQ(std::pair(model.value(), passes), std::pair(1.0, 3));
  }
  Adder model;
  model.optimizers = [&](Context&) { return std::make_shared<TwoPasses>(model.parameters(), 1); };
  EXPECT_ERROR("TwoPasses runs the batch again",
               Trainer(quiet({.accumulate_grad_batches = 2, .max_steps = 1})).fit(model, ones()));
}

TEST_F(Parameters, TheScaleNeverReachesAManualStep) {
  for (const bool through_context : {true, false}) {
    Adder model;
    model.automatic_optimization = false;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      torch::optim::Optimizer& optimizer = ctx.optimizers()[0];
      if (ctx.batch_idx() != 2) optimizer.zero_grad();
      ctx.backward(model.loss(x));
      ctx.clip_gradients(optimizer, 1e6);
      if (ctx.batch_idx() == 2) through_context ? ctx.step(optimizer) : void(optimizer.step());
      return torch::Tensor();
    };
    Trainer(quiet({.max_epochs = 1, .precision = Precision::fp16_mixed})).fit(model, ones());
    EXPECT_EQ(model.value(), 2);
  }
}

TEST_F(Parameters, TwoThatShareTheirMemoryAreNamedAndSurviveAveraging) {
  Adder model;
  model.register_parameter("twin", torch::zeros({})).set_data(model.w.detach());
  std::vector<double> trained;
  Trainer trainer(quiet({.max_epochs = 2}));
  trainer.add<WeightAveraging>({});
  trainer.add<LambdaCallback>({.on_train_epoch_end = [&](Context&) { trained.push_back(model.value()); }});
  trainer.fit(model, ones(), ones());
  EXPECT_EQ(trained, (std::vector<double>{4, 8}));
  EXPECT_EQ(said("w, twin share their memory"), 1);
}

}  // namespace
}  // namespace fulmen::testing
