#include <csignal>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/trainer/sync_batch_norm.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Sharding = Sandbox;
namespace optim = torch::optim;

TrainerOptions sharded(TrainerOptions options, Shard shard = Shard::optimizer) {
  options.shard = shard;
  return quiet(std::move(options));
}

/// With pieces that are uneven or empty, a scalar, a transposed and a frozen parameter, and two groups.
struct Uneven : Net {
  explicit Uneven(std::int64_t wide = 5) {
    const torch::Tensor scale = register_parameter("scale", torch::ones({}));
    const torch::Tensor turned = register_parameter("turned", torch::eye(8).roll(1, 0).t());
    const torch::Tensor broad = register_parameter("broad", torch::linspace(0, 1, wide));
    fc1->bias.requires_grad_(false);
    between = [=](const torch::Tensor& x) { return (x.matmul(turned) * scale) + broad.square().mean(); };
    optimizers = [this](Context&) {
      auto adam = std::make_shared<optim::AdamW>(fc1->parameters(), optim::AdamWOptions(0.01).amsgrad(true));
      std::vector<torch::Tensor> rest = parameters(false);
      std::ranges::copy(fc2->parameters(), std::back_inserter(rest));
      // Only newer LibTorch gives a group the optimizer's value for an option that the group leaves out.
      const auto faster = optim::AdamWOptions(0.02).amsgrad(true);
      adam->add_param_group({rest, std::make_unique<optim::AdamWOptions>(faster)});
      return Optimizers(adam);
    };
    to(torch::kDouble);
  }
};

FitResult fit_uneven(Net& model, TrainerOptions options, const fs::path& from = {}, const fs::path& to = {}) {
  options.precision = Precision::fp64;
  Trainer trainer(options);
  const auto save = [&](Context& ctx) {
    if (!to.empty() && ctx.global_step() == 2) ctx.save_checkpoint(to, {.timing = SaveTiming::background});
  };
  trainer.add<LambdaCallback>({.on_train_batch_end = save});
  const std::int64_t share =
      std::max<std::int64_t>(options.devices.count().value_or(1), 1) * options.accumulate_grad_batches;
  return trainer.fit(model, loader_of(96, {.batch_size = 24 / share}), {.ckpt_path = from});
}

TEST_F(Sharding, GivesTheWeightsOfOneProcess) {
  for (const std::int64_t wide : {5, 2'500'003, 2'500'008}) {  // Several buckets, with and without padding.
    Uneven alone(wide);
    fit_uneven(alone, quiet({.gradient_clip_val = 0.1, .max_epochs = 1}));
    EXPECT_GT(distance(alone, Uneven(wide)), 0.01);
    for (const auto& [ranks, accumulate] : {std::pair(2, 1), {3, 2}, {4, 3}}) {
      Uneven model(wide);
      fit_uneven(model, sharded({.accumulate_grad_batches = accumulate,
                                 .devices = ranks,
                                 .gradient_clip_val = 0.1,
                                 .max_epochs = 1}));
      EXPECT_LT(distance(model, alone), 1e-9) << wide << ' ' << ranks;
    }
  }
}

TEST_F(Sharding, ACheckpointIsThatOfOneProcessAndResumesOnAnyRanks) {
  constexpr std::int64_t wide = 300'001;
  Uneven alone(wide);
  fit_uneven(alone, quiet({.max_epochs = 1}), {}, "alone.ckpt");
  Uneven unbroken(wide);
  fit_uneven(unbroken, sharded({.devices = 3, .max_epochs = 1}), {}, "three.ckpt");

  std::array<std::vector<torch::Tensor>, 2> states;
  for (const int i : {0, 1}) {
    Value(read_checkpoint(i == 0 ? "alone.ckpt" : "three.ckpt").at("optimizer_states"))
        .for_each_tensor([&](const torch::Tensor& state) { states.at(i).push_back(state); });
  }
  ASSERT_EQ(states[0].size(), 6 * 3);  // Each parameter that is not frozen has three tensors.
  EXPECT_TRUE(std::ranges::equal(states[0], states[1], [](const auto& a, const auto& b) {
    return a.sizes() == b.sizes() && a.allclose(b, 1e-7, 1e-14);
  }));

  for (const auto& [ranks, shard, file] : {std::tuple(3, Shard::optimizer, "three.ckpt"),
                                           {4, Shard::optimizer, "three.ckpt"},
                                           {2, Shard::none, "three.ckpt"},
                                           {1, Shard::optimizer, "three.ckpt"},
                                           {2, Shard::optimizer, "alone.ckpt"}}) {
    Uneven model(wide);
    fit_uneven(model, sharded({.devices = ranks, .max_epochs = 1}, shard), file);
    EXPECT_LE(distance(model, unbroken), ranks == 3 ? 0 : 1e-9) << ranks << ' ' << file;
  }
}

TEST_F(Sharding, ACheckpointWithinAGroupOfBatchesResumes) {
  const auto options = [](int ranks, Shard shard) {
    return sharded({.accumulate_grad_batches = 2, .devices = ranks, .max_epochs = 1}, shard);
  };
  for (const Shard saver : {Shard::optimizer, Shard::none}) {
    Uneven unbroken;
    fit_uneven(unbroken, options(3, saver), {}, "open.ckpt");  // Its last save has one batch waiting.
    for (const auto& [ranks, shard] : {std::pair(3, saver), {2, Shard::optimizer}, {2, Shard::none}}) {
      Uneven model;
      fit_uneven(model, options(ranks, shard), "open.ckpt");
      EXPECT_LE(distance(model, unbroken), ranks == 3 ? 0 : 1e-9) << ranks;
    }
  }
}

TEST_F(Sharding, StateFollowsAParameterIntoAnotherLayout) {
  const auto fit = [](bool channels_last, const fs::path& from) {
    seed_everything(0);
    Net model;
    const torch::Tensor kernel = model.register_parameter("kernel", torch::randn({2, 3, 2, 2}));
    model.between = [=](const torch::Tensor& x) {
      return x * (kernel.flatten() * torch::arange(24)).sin().mean();
    };
    model.optimizers = [&](Context&) { return Optimizers(optim::Adam(model.parameters(), 0.01)); };
    fit_uneven(model, sharded({.channels_last = channels_last, .devices = 2, .max_epochs = 1}), from,
               from.empty() ? "saved.ckpt" : "");
    return kernel;
  };
  const torch::Tensor unbroken = fit(true, {});
  EXPECT_TRUE(fit(false, "saved.ckpt").allclose(unbroken, 0, 1e-9));
}

TEST_F(Sharding, AHookChangesGradientsInPlaceAndReadsThemWhole) {
  const auto fit = [](TrainerOptions options, const Hook& hook) {
    Uneven model;
    Trainer trainer(std::move(options));
    trainer.add<LambdaCallback>({.on_before_optimizer_step = hook});
    const std::int64_t ranks = trainer.options().devices.count().value_or(1);
    const FitResult result = trainer.fit(model, loader_of(24, {.batch_size = 12 / ranks}));
    EXPECT_FALSE(ranks > 1 && model.fc2->weight.grad().defined());
    return std::pair(flat_weights(model), result.metrics.at("norm"));
  };
  const Hook edit = [](Context& ctx) {
    const torch::Tensor weight = ctx.model().named_parameters()["turned"];
    weight.grad().mul_(torch::arange(8)).add_(weight.detach(), 0.1).clamp_(-0.05, 0.05);
    torch::nn::utils::clip_grad_value_(ctx.model().parameters(), 0.04);
    weight.grad().detach().mul_(2);
    ctx.log("norm", ctx.unsharded(weight.grad()).matmul(torch::arange(8, torch::kDouble)).norm());
  };
  const auto [weights, norm] = fit(quiet({.max_epochs = 1, .precision = Precision::fp64}), edit);
  const TrainerOptions three = sharded({.devices = 3, .max_epochs = 1, .precision = Precision::fp64});
  const auto [their_weights, their_norm] = fit(three, edit);
  EXPECT_TRUE(their_weights.allclose(weights, 0, 1e-9));
  EXPECT_NEAR(their_norm, norm, 1e-9);
  EXPECT_ERROR("get the whole with ctx.unsharded",
               fit(three, [](Context& ctx) { ctx.log("norm", ctx.model().parameters()[0].grad().norm()); }));
}

TEST_F(Sharding, ManualPassesWithAndWithoutSyncAddUp) {
  const auto fit = [](int ranks, const Hook& last = nullptr) {
    Adder model;
    model.automatic_optimization = false;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      ctx.optimizers()[0].zero_grad(/*set_to_none=*/ctx.batch_idx() == 0);
      for (const bool sync : {true, false, true, true}) ctx.backward(model.loss(x), {.sync = sync});
      if (last) last(ctx);
      ctx.step(ctx.optimizers()[0]);
      return torch::Tensor();
    };
    Trainer(sharded({.devices = ranks, .max_epochs = 1}))
        .fit(model, numbers({1, 3, 2, 8}, {.batch_size = 2 / ranks}));
    return model.value();
  };
  EXPECT_EQ(fit(1), 4 * 7);
  EXPECT_EQ(fit(2), 4 * 7);
  EXPECT_ERROR("use ctx.backward",
               fit(2, [](Context& ctx) { ctx.model().parameters()[0].square().backward(); }));
  EXPECT_ERROR("step with ctx.step", fit(2, [](Context& ctx) { ctx.optimizers()[0].step(nullptr); }));
}

TEST_F(Sharding, AGradientThatIsKeptKeepsItsValues) {
  for (const Shard shard : {Shard::none, Shard::optimizer}) {
    Adder model;
    model.automatic_optimization = false;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      ctx.backward(model.loss(x));
      const torch::Tensor first = model.w.grad();
      ctx.optimizers()[0].zero_grad();
      ctx.backward(model.loss(10 * x));
      model.w.grad().add_(first);
      ctx.step(ctx.optimizers()[0]);
      return torch::Tensor();
    };
    Trainer(sharded({.devices = 2, .max_epochs = 1}, shard)).fit(model, numbers({1, 3}, {.batch_size = 1}));
    EXPECT_EQ(model.value(), 22);
  }
}

TEST_F(Sharding, AParameterThatIsFrozenWithinAGroupOfBatchesIsSteppedAlike) {
  const auto fit = [](int ranks, Shard shard) {
    Net model;
    Trainer trainer(sharded({.accumulate_grad_batches = 2, .devices = ranks, .max_epochs = 1}, shard));
    trainer.add<LambdaCallback>(
        {.on_train_batch_end = [&](Context&) { model.fc1->weight.requires_grad_(false); }});
    trainer.fit(model, loader_of(16, {.batch_size = 4 / ranks}));
    return flat_weights(model);
  };
  for (const Shard shard : {Shard::none, Shard::optimizer})
    EXPECT_TRUE(fit(2, shard).allclose(fit(1, shard), 0, 1e-6));
}

TEST_F(Sharding, AReplacedParameterKeepsItsRowsOfState) {
  const auto fit = [](const TrainerOptions& options) {
    Uneven model;
    Trainer trainer(options);
    const auto grow = [](Context& ctx) {
      const torch::Tensor broad = ctx.model().named_parameters()["broad"];
      const torch::Tensor rows = torch::tensor({4, 0, 0, -1, 2, 3, 1});
      if (ctx.global_step() == 2)
        ctx.replace_parameter(broad, broad.index_select(0, rows.clamp_min(0)), rows);
    };
    trainer.add<LambdaCallback>({.on_train_batch_end = grow});
    trainer.fit(model, loader_of(24, {.batch_size = 6 / options.devices.count().value_or(1)}));
    return flat_weights(model);
  };
  EXPECT_TRUE(fit(sharded({.devices = 3, .max_epochs = 1, .precision = Precision::fp64}))
                  .allclose(fit(quiet({.max_epochs = 1, .precision = Precision::fp64})), 0, 1e-9));
}

TEST_F(Sharding, ALayerThatCommunicatesGoesWithUnusedParameters) {
  const auto fit = [](Shard shard) {
    Net model;
    const auto norm = model.register_module("norm", SyncBatchNorm(8));
    const torch::Tensor late = model.register_parameter("late", torch::ones({7'000'000}));
    model.between = [=](const torch::Tensor& x) { return norm->forward(x); };
    model.step = [&](const Example& batch, Context& ctx) {
      const torch::Tensor loss = model.loss(batch);
      return ctx.rank() == 0 ? loss + late.square().sum() : loss;
    };
    model.optimizers = [&](Context&) {
      std::vector<torch::Tensor> all = model.parameters();
      std::ranges::reverse(all);  // So `late` fills the first buckets.
      return Optimizers(optim::SGD(all, 0.1));
    };
    Trainer(sharded({.devices = 2, .find_unused_parameters = true, .max_steps = 2}, shard))
        .fit(model, loader_of(16));
    return flat_weights(model);
  };
  EXPECT_TRUE(fit(Shard::optimizer).allclose(fit(Shard::none), 0, 1e-6));
}

TEST_F(Sharding, AnExceptionLeavesACheckpointAndADeathSaysWhyNot) {
  const auto fit = [](Net& model, const Hook& fault, const fs::path& from = {}) {
    Trainer trainer(sharded({.devices = 2, .max_epochs = 1, .precision = Precision::fp64}));
    trainer.add<LambdaCallback>({.on_before_optimizer_step =
                                     [&](Context& ctx) {
                                       if (fault && ctx.rank() == 1 && ctx.global_step() == 2) fault(ctx);
                                     },
                                 .on_exception = [](Context& ctx) { ctx.save_checkpoint("failed.ckpt"); }});
    trainer.fit(model, loader_of(32), {.ckpt_path = from});
  };
  Uneven unbroken;
  fit(unbroken, nullptr);
  Uneven model;
  EXPECT_ERROR("rank 1 failed in on_before_optimizer_step", fit(model, [](Context&) { throw Error("no"); }));
  fit(model, nullptr, "failed.ckpt");
  EXPECT_EQ(distance(model, unbroken), 0);

  fs::remove("failed.ckpt");
  EXPECT_ERROR("rank 1", fit(model, [](Context&) { std::raise(SIGKILL); }));
  EXPECT_FALSE(fs::exists("failed.ckpt"));
}

TEST_F(Sharding, RefusesWhatNeedsWholeTensors) {
  Net model;
  model.optimizers = [&](Context&) { return Optimizers(optim::LBFGS(model.parameters())); };
  for (const int ranks : {1, 2}) {
    EXPECT_ERROR("cannot shard LBFGS",
                 Trainer(sharded({.devices = ranks, .max_epochs = 1})).fit(model, loader_of(8)));
  }
  model.optimizers = [&](Context&) { return Optimizers(optim::Adam(model.parameters())); };
  Trainer saver(sharded({.devices = 2, .max_epochs = 1}));
  saver.add<LambdaCallback>(
      {.on_train_batch_end = [](Context& ctx) { torch::save(ctx.optimizers()[0], "adam.pt"); }});
  EXPECT_ERROR("a rank has only its shard", saver.fit(model, loader_of(8)));
  model.register_parameter("gaps", torch::ones({6}).slice(0, 0, 6, 2));
  EXPECT_ERROR("a view with gaps",
               Trainer(sharded({.devices = 2, .max_epochs = 1})).fit(model, loader_of(8)));
}

}  // namespace
}  // namespace fulmen::testing
