#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>

#include "support/support.h"

// What a checkpoint leaves out, and what a resume may pass over.
namespace fulmen::testing {
namespace {

using PartialCheckpoints = Sandbox;

constexpr std::int64_t base_floats = 250'000;

struct OnABase : Net {
  torch::Tensor base;

  explicit OnABase(double value = 1) {
    base = register_parameter("base", torch::full({base_floats}, value), /*requires_grad=*/false);
    register_parameter("tied", base, /*requires_grad=*/false);
    between = [this](const torch::Tensor& x) { return x * base.mean(); };
    optimizers = [this](Context&) { return Optimizers(torch::optim::Adam(parameters(), 0.01)); };
  }
};

/// Saves after the third step, unless it resumes.
FitResult fit_and_save(Net& model, TrainerOptions options, const fs::path& from = {},
                       const Hook& after_step = nullptr) {
  options.max_epochs = 2;
  Trainer trainer(quiet(options));
  if (!options.save_frozen_weights) trainer.add<EMAWeightAveraging>({.decay = 0.5});
  trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context& ctx) {
    if (after_step) after_step(ctx);
    if (from.empty() && ctx.global_step() == 3)
      ctx.save_checkpoint("third.ckpt", {.timing = SaveTiming::after_hook});
  }});
  return trainer.fit(model, loader_of(16), loader_of(4), {.ckpt_path = from});
}

TEST_F(PartialCheckpoints, FrozenWeightsStayOutAndTheResumeIsExact) {
  for (const int ranks : {1, 2}) {
    const TrainerOptions options{.devices = ranks, .save_frozen_weights = false};
    OnABase unbroken;
    fit_and_save(unbroken, options);
    EXPECT_LT(fs::file_size("third.ckpt"), base_floats / 4);
    OnABase resumed;
    fit_and_save(resumed, options, "third.ckpt");
    EXPECT_EQ(distance(resumed, unbroken), 0);
    OnABase other(2);
    EXPECT_ERROR("2 of them differ in the model: base was float32[250000] with CRC-32",
                 fit_and_save(other, options, "third.ckpt"));
    EXPECT_EQ(distance(other, OnABase(2)), 0);
  }
}

TEST_F(PartialCheckpoints, AFrozenWeightThatTheFitHasChangedIsSaved) {
  const Hook change = [](Context& ctx) {
    if (ctx.global_step() == 1) ctx.model().named_parameters()["base"].data().add_(1);
  };
  OnABase unbroken;
  fit_and_save(unbroken, {.save_frozen_weights = false}, {}, change);
  OnABase resumed;
  fit_and_save(resumed, {.save_frozen_weights = false}, "third.ckpt", change);
  EXPECT_EQ(distance(resumed, unbroken), 0);
  EXPECT_EQ(read_checkpoint("third.ckpt").at("current_model_state").at("base").as_tensor()[0].item<double>(),
            2);
}

TEST_F(PartialCheckpoints, EveryReaderChecksTheBaseOrSaysThatItIsMissing) {
  OnABase trained;
  fit_and_save(trained, {.save_frozen_weights = false});
  OnABase loaded;
  EXPECT_TRUE(load_weights(loaded, "third.ckpt").missing.empty());
  OnABase tested;
  Trainer(quiet({})).test(tested, loader_of(4), {.ckpt_path = "third.ckpt"});
  EXPECT_EQ(distance(loaded, tested), 0);
  EXPECT_GT(distance(loaded, OnABase()), 0);

  OnABase other(2);
  EXPECT_ERROR("differ in the model", load_weights(other, "third.ckpt"));
  EXPECT_ERROR("differ in the model",
               Trainer(quiet({})).test(other, loader_of(4), {.ckpt_path = "third.ckpt"}));
  EXPECT_EQ(load_weights(other, "third.ckpt", {.strict = false}).missing.size(), 2);
  EXPECT_EQ(said("is from another base"), 1);
  EXPECT_FALSE(read_state_dict("third.ckpt").contains("base"));
  EXPECT_EQ(said("leaves out 2 frozen weights"), 1);
}

TEST_F(PartialCheckpoints, SaveWeightsTakesAFilter) {
  const OnABase model;
  for (const char* file : {"trained.pt", "trained.safetensors"}) {
    save_weights(model, file, {.filter = [](const std::string& name, const torch::Tensor& weight) {
                   return weight.requires_grad() && name != "fc2.bias";
                 }});
    std::vector<std::string> names = read_state_dict(file).keys();
    std::ranges::sort(names);
    EXPECT_EQ(names, std::vector<std::string>({"fc1.bias", "fc1.weight", "fc2.weight"}));
  }
  EXPECT_ERROR("the filter keeps nothing",
               save_weights(model, "none.pt", {.filter = [](const auto&, const auto&) { return false; }}));
}

TEST_F(PartialCheckpoints, ALooseResumeGoesByNameAndSaysWhatItSkips) {
  const auto with_extras = [](Net& model, const std::map<std::string, std::int64_t>& sizes) {
    for (const auto& [name, size] : sizes)
      model.register_parameter(name, torch::ones({size}), name != "frozen");
    model.step = [&](const Example& batch, Context&) {
      return model.loss(batch) + torch::cat(model.parameters(false)).square().sum();
    };
    model.optimizers = [&](Context&) {
      return Optimizers(torch::optim::Adam(model.parameters(), 0.01), StepLR({.gamma = 0.5}));
    };
  };
  for (const Shard shard : {Shard::none, Shard::optimizer}) {
    const TrainerOptions options{.devices = shard == Shard::none ? 1 : 2, .shard = shard};
    Net unbroken;
    with_extras(unbroken, {{"gone", 2}, {"head", 3}});
    fit_and_save(unbroken, options);
    Net changed;
    with_extras(changed, {{"added", 1}, {"frozen", 1}, {"head", 4}});
    EXPECT_ERROR("the weights do not fit the model", fit_and_save(changed, options, "third.ckpt"));
    changed.strict_loading = false;
    fit_and_save(changed, options, "third.ckpt");
    EXPECT_EQ(distance(*changed.fc1, *unbroken.fc1) + distance(*changed.fc2, *unbroken.fc2), 0);
    EXPECT_LT(changed.named_parameters()["added"].item<double>(), 1);
    EXPECT_EQ(changed.named_parameters()["frozen"].item<double>(), 1);
  }
  EXPECT_EQ(said("not in the file: added, frozen; of another shape there: head; not in the model: gone"), 2);
  EXPECT_EQ(said("the state of gone [2], head [3]"), 2);
}

TEST_F(PartialCheckpoints, StateFollowsParametersThatChangePlaces) {
  const auto fit = [](const std::vector<std::string>& order, bool in_groups, const fs::path& from) {
    Net model;
    const torch::Tensor a = model.register_parameter("a", torch::ones({8}));
    const torch::Tensor b = model.register_parameter("b", torch::zeros({8}));
    model.between = [=](const torch::Tensor& x) { return (x * a) + b; };
    model.optimizers = [&](Context&) {
      const auto named = model.named_parameters();
      if (!in_groups) return Optimizers(torch::optim::Adam({named[order[0]], named[order[1]]}, 0.1));
      std::vector<torch::optim::OptimizerParamGroup> groups;
      groups.reserve(order.size());
      for (const std::string& name : order) {
        groups.emplace_back(std::vector{named[name]},
                            std::make_unique<torch::optim::AdamOptions>(name == "a" ? 0.1 : 1e-4));
      }
      return Optimizers(torch::optim::Adam(groups));
    };
    fit_and_save(model, {}, from);
    return flat_weights(model);
  };
  for (const bool in_groups : {false, true}) {
    const torch::Tensor unbroken = fit({"a", "b"}, in_groups, {});
    EXPECT_TRUE(fit({"b", "a"}, in_groups, "third.ckpt").equal(unbroken));
    EXPECT_EQ(said("as its groups have changed"), in_groups ? 1 : 0);
  }
}

TEST_F(PartialCheckpoints, AChangedModelIsFrozenAsTheProgramSays) {
  Net trained;
  fit_and_save(trained, {});
  Net changed;
  changed.strict_loading = false;
  changed.register_parameter("head", torch::ones({1}));
  changed.fc1->weight.requires_grad_(false);
  fit_and_save(changed, {}, "third.ckpt");
  EXPECT_TRUE(changed.fc1->weight.equal(read_state_dict("third.ckpt")["fc1.weight"]));
  EXPECT_FALSE(changed.fc2->weight.equal(read_state_dict("third.ckpt")["fc2.weight"]));
}

TEST_F(PartialCheckpoints, TrainingWhatEarlierFilesLackIsNamed) {
  OnABase model;
  fit_and_save(model, {.save_frozen_weights = false}, {}, [&](Context& ctx) {
    if (ctx.global_step() == 1) ctx.save_checkpoint("first.ckpt");
    model.base.requires_grad_();
  });
  EXPECT_EQ(said("earlier checkpoints leave out base, tied, which is now trained"), 1);
}

TEST_F(PartialCheckpoints, ManualOptimizationSavesGradientsOnce) {
  const auto fit = [](OnABase& model, int ranks, const fs::path& from) {
    model.base.requires_grad_();
    model.automatic_optimization = false;
    model.optimizers = [&](Context&) { return Optimizers(torch::optim::SGD(model.parameters(), 0.1)); };
    model.step = [&](const Example& batch, Context& ctx) {
      ctx.backward(model.loss(batch));  // The gradients are never zeroed, so a resume needs them.
      ctx.step(ctx.optimizers()[0]);
      return torch::Tensor();
    };
    fit_and_save(model, {.devices = ranks}, from);
  };
  OnABase unbroken;
  fit(unbroken, 3, {});
  EXPECT_LT(fs::file_size("third.ckpt"), base_floats * 4 * 2.1);
  OnABase resumed;
  fit(resumed, 3, "third.ckpt");
  EXPECT_EQ(distance(resumed, unbroken), 0);
}

TEST_F(PartialCheckpoints, LargeOutputsAreSavedOnlyIfTrainingReadsThem) {
  for (const bool reads : {false, true}) {
    const auto fit = [&](const fs::path& from) {
      Net model;
      model.in_evaluation = [](Context& ctx) { ctx.collect("large", torch::ones({base_floats})); };
      Trainer trainer(quiet({.max_epochs = 1}));
      trainer.add<LambdaCallback>({.on_train_epoch_end = [&](Context& ctx) {
        if (reads) {
          EXPECT_TRUE(ctx.outputs().contains("large"));
        }
        ctx.save_checkpoint("end.ckpt");
      }});
      return trainer.fit(model, loader_of(4), loader_of(4), {.ckpt_path = from}).outputs;
    };
    EXPECT_TRUE(fit({}).contains("large"));
    EXPECT_EQ(fs::file_size("end.ckpt") > base_floats * 4, reads);
    EXPECT_EQ(fit("end.ckpt").contains("large"), reads);
    EXPECT_EQ(said("the outputs lack large"), 1);
  }
}

TEST_F(PartialCheckpoints, LargeWeightsGoBackToACutThroughTheDisk) {
  const auto fit = [](Net& model, std::int64_t steps) {
    model.register_buffer("large", torch::zeros({5'000'000}));
    Trainer trainer(logged({.max_steps = steps}));
    trainer.add<LambdaCallback>(
        {.on_train_epoch_end = [&](Context&) { model.fc1->weight.detach().mul_(0.5); }});
    return trainer.fit(model, loader_of(16), {.ckpt_path = "last"}).log_dir;
  };
  Net unbroken;
  fs::remove_all(fit(unbroken, 4));
  Net stopped;
  fit(stopped, 2);
  Net resumed;
  fit(resumed, 4);
  EXPECT_EQ(distance(resumed, unbroken), 0);
}

}  // namespace
}  // namespace fulmen::testing
