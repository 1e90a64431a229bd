#include <random>

#include <fulmen/callbacks/accumulation.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/every_n_steps.h>
#include <fulmen/callbacks/finetuning.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/monitors.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Resume = Sandbox;
namespace optim = torch::optim;

/// Saves itself through LibTorch's archives.
struct SignSgd : optim::Optimizer {
  explicit SignSgd(std::vector<torch::Tensor> parameters)
      : Optimizer(std::move(parameters), std::make_unique<Rate>()) {}
  struct Rate : optim::OptimizerCloneableOptions<Rate> {
    double lr = 0.02;
    double get_lr() const override { return lr; }
    void set_lr(double rate) override { lr = rate; }
  };
  torch::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    drift = (drift * 0.5) + param_groups()[0].params()[0].grad().mean();
    for (const torch::Tensor& parameter : param_groups()[0].params()) {
      parameter.sub_((parameter.grad() + drift).sign(), param_groups()[0].options().get_lr());
    }
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override { archive.write("drift", drift, true); }
  void load(torch::serialize::InputArchive& archive) override { archive.read("drift", drift, true); }
  torch::Tensor drift = torch::zeros({});
};

std::shared_ptr<optim::Optimizer> optimizer_number(int kind, const std::vector<torch::Tensor>& all) {
  if (kind >= std::ssize(optimizer_names)) return std::make_shared<SignSgd>(all);
  return optimizer_named(optimizer_names.at(kind), all, 0.01);
}

/// A model with every kind of state.
struct Restless : Net {
  explicit Restless(int kind) {  // NOLINT(*-random-generator-seed): runs must repeat.
    dropout = 0.2;
    register_state("noise", noise, {.per_rank = true});
    register_state("epochs", epochs);
    optimizers = [this, kind](Context&) -> Optimizers {
      const auto optimizer = optimizer_number(kind, parameters());
      if (kind % 2 == 0) {
        return {
            optimizer, Warmup({.steps = 3}, CosineAnnealingLR({.t_max = 40})), {.interval = Interval::step}};
      }
      return {optimizer,
              ReduceLROnPlateau({.monitor = minimize("val_loss"), .patience = 0, .threshold = 0.5})};
    };
    step = [this](const Batch& batch, Context& ctx) {
      const torch::Tensor guess =
          forward(batch.data + (0.01 * static_cast<double>((noise() % (3 + ctx.rank())) + epochs.size())));
      ctx.log("rmse", root_mean_squared_error(guess, batch.target));
      torch::Tensor value = torch::mse_loss(guess, batch.target);
      ctx.log("train_loss", value, {.on_epoch = true, .on_step = true});
      return value;
    };
  }
  void on_train_batch_end(Context& ctx) override { ctx.log("late", static_cast<double>(noise() % 100)); }
  void on_train_epoch_end(Context& ctx) override {
    epochs.push_back(ctx.callback_metrics().at("train_loss_epoch"));
  }

  std::minstd_rand noise;
  std::vector<double> epochs;
};

Loader<Example> noisy_loader(int workers) {
  const auto get = [all = samples(29)](std::int64_t index, at::Generator& generator) {
    return Example(all.data[index] + (0.1 * torch::randn({4}, generator)), all.target[index]);
  };
  return dataset_loader(29, get, {.batch_size = 2, .num_workers = workers, .shuffle = true});
}

void expect_same_end(const FitResult& resumed, const FitResult& whole) {
  EXPECT_EQ(to_value(resumed.metrics), to_value(whole.metrics));
  EXPECT_EQ(read_text(resumed.log_dir / "metrics.csv"), read_text(whole.log_dir / "metrics.csv"));
  const Value ours = read_checkpoint(resumed.log_dir / "checkpoints/last.ckpt");
  const Value theirs = read_checkpoint(whole.log_dir / "checkpoints/last.ckpt");
  for (const char* key : {"global_step", "state_dict", "optimizer_states", "lr_schedulers"}) {
    EXPECT_EQ(ours.at(key), theirs.at(key)) << key;
  }
}

TEST_F(Resume, AnyStepOnAnyRanksIsBitIdentical) {
  std::mt19937 random(7);  // NOLINT(*-random-generator-seed): the cases must repeat.
  for (int round = 0; round < 42; ++round) {
    const int kind = round % 7;
    const int ranks = 1 + (round % 3);
    const int accumulate = kind == 5 ? 1 : 1 + static_cast<int>(random() % 3);
    const int way = static_cast<int>(random() % 3);
    const BatchAmount interval = random() % 2 == 0 ? fraction(1) : batches(3);
    std::int64_t stop_at = 0;
    const auto fit = [&](Net& model, const std::string& name, const fs::path& from) {
      const bool stops = stop_at > 0 && from.empty();
      seed_everything(from.empty() ? round : 999);
      Trainer trainer(logged({.accumulate_grad_batches = accumulate,
                              .devices = ranks,
                              .log_every_n_steps = 2,
                              .max_epochs = 3,
                              .max_steps = stops && way == 0 ? stop_at : -1,
                              .run_name = detail::concat(name, round),
                              .val_check_interval = interval}));
      trainer.add<ModelCheckpoint>({.every_n_train_steps = way == 2 ? 1 : 0, .save_last = true});
      trainer.add<LambdaCallback>({.on_train_batch_end =
                                       [&](Context& ctx) {
                                         if (stops && way == 1 && ctx.global_step() == stop_at) {
                                           ctx.request_stop();
                                         }
                                       },
                                   .on_train_batch_start =
                                       [&](Context& ctx) {
                                         require(!stops || way != 2 || ctx.global_step() < stop_at,
                                                 "it goes on");
                                       }});
      return trainer.fit(model, noisy_loader(static_cast<int>(random() % 3)), loader_of(7),
                         {.ckpt_path = from});
    };
    Restless straight(kind);
    const FitResult whole = fit(straight, "whole", "");
    stop_at = 1 + static_cast<std::int64_t>(random() % (whole.global_step - 1));
    SCOPED_TRACE(
        detail::concat("round ", round, ", way ", way, ", step ", stop_at, " of ", whole.global_step));
    Restless first(kind);
    EXPECT_TRUE(contains(error_of([&] { fit(first, "parts", ""); }),
                         way == 2 ? "untrue: it goes on" : "nothing was thrown"));
    Restless second(kind);
    expect_same_end(fit(second, "parts", "last"), whole);
    EXPECT_EQ(distance(second, straight), 0);
    EXPECT_EQ(second.epochs, straight.epochs);
  }
}

TEST_F(Resume, WithinAGroupOfBatchesAndOnAStream) {
  const auto fit = [](Net& model, const fs::path& from) {
    seed_everything(from.empty() ? 0 : 1);
    Trainer trainer(quiet({.accumulate_grad_batches = 3, .devices = 2, .max_steps = 4}));
    trainer.add<LambdaCallback>({.on_train_batch_end = [](Context& ctx) {
      if (ctx.batch_idx() == 4) ctx.save_checkpoint("middle.ckpt", {.timing = SaveTiming::after_hook});
    }});
    trainer.fit(model,
                stream_loader(
                    [](StreamPosition& at) {
                      return Example(torch::randn({3, 4}, at.generator), torch::ones({3, 3}));
                    },
                    {.prefetch = 2}),
                {.ckpt_path = from});
  };
  Restless straight(2);
  Restless resumed(2);
  fit(straight, "");
  fit(resumed, "middle.ckpt");
  EXPECT_EQ(distance(resumed, straight), 0);
}

TEST_F(Resume, WithOtherRanksGoesOnFromTheSameSample) {
  Net straight;
  Net model;
  const FitResult whole =
      Trainer(quiet({.max_epochs = 2})).fit(straight, loader_of(40, {.batch_size = 6, .shuffle = true}));
  seed_everything(0);
  Trainer(logged({.devices = 3, .max_steps = 10}))
      .fit(model, loader_of(40, {.batch_size = 2, .shuffle = true}));
  const FitResult rest =
      Trainer(logged({.devices = 2, .max_epochs = 2}))
          .fit(model, loader_of(40, {.batch_size = 3, .shuffle = true}), {.ckpt_path = "last"});
  EXPECT_LT(distance(model, straight), 1e-5);
  EXPECT_NEAR(rest.metrics.at("train_loss_epoch"), whole.metrics.at("train_loss_epoch"), 1e-5);
  EXPECT_EQ(said("is from 3 ranks and this run has 2: it goes on from sample 18 of epoch 1"), 1);
}

TEST_F(Resume, EveryCallbackSurvivesOnAnyRanks) {
  const std::map<std::string, std::function<void(Trainer&)>> cases = {
      {"pruning",
       [](Trainer& t) {
         t.add<ModelPruning>(
             {.amount = 0.2, .pruning_fn = PruningFn::random_unstructured, .resample_parameters = true});
       }},
      {"ema", [](Trainer& t) { t.add<EMAWeightAveraging>({.decay = 0.7}); }},
      {"swa",
       [](Trainer& t) {
         t.add<StochasticWeightAveraging>({.annealing_epochs = 2, .swa_epoch_start = 1, .swa_lr = 0.02});
       }},
      {"accumulation", [](Trainer& t) { t.add<GradientAccumulationScheduler>({.scheduling = {{1, 2}}}); }},
      {"finetuning",
       [](Trainer& t) { t.add<BackboneFinetuning>({.backbone = "fc1", .unfreeze_backbone_at_epoch = 1}); }},
      {"periodic",
       [](Trainer& t) {
         t.add<EveryNSteps>({.action = [](Context& ctx) { ctx.model().parameters()[0].data().mul_(0.9); },
                             .rank_zero_only = true,
                             .steps = 4});
       }},
      {"modes",
       [](Trainer& t) {
         t.add<LambdaCallback>({.on_train_epoch_start = [](Context& ctx) {
           ctx.model().train(ctx.current_epoch() != 1);
           ctx.model().parameters()[0].set_requires_grad(ctx.current_epoch() != 1);
         }});
       }},
      {"watchers", [](Trainer& t) {
         t.add<LearningRateMonitor>();
         t.add<SpikeDetection>({.rtol = 100});
         t.add<EarlyStopping>({.min_delta = 100, .monitor = minimize("val_loss"), .patience = 2});
       }}};
  for (const auto& [name, add] : cases) {
    for (const int ranks : {1, 2}) {
      SCOPED_TRACE(detail::concat(name, ranks));
      const auto fit = [&, &adder = add](Net& model, const std::string& run, int steps) {
        seed_everything(0);
        Trainer trainer(logged({.devices = ranks,
                                .log_every_n_steps = 1,
                                .max_epochs = 4,
                                .max_steps = steps,
                                .run_name = run}));
        adder(trainer);
        trainer.add<ModelCheckpoint>({.save_last = true});
        trainer.add<LambdaCallback>(
            {.on_fit_end = [](Context& ctx) { require_agreement(ctx, flat_weights(ctx.model())); }});
        return trainer.fit(
            model, loader_of(20 * static_cast<std::int64_t>(ranks), {.batch_size = 4, .shuffle = true}),
            loader_of(7), {.ckpt_path = "last"});
      };
      fs::remove_all("runs");
      Restless straight(2);
      const FitResult whole = fit(straight, "whole", -1);
      for (const int steps : {5, 7}) {
        Restless part(2);
        fit(part, "parts", steps);
      }
      for (int again = 0; again < 2; ++again) {  // The second time, the run has ended already.
        Restless model(2);
        expect_same_end(fit(model, "parts", -1), whole);
        EXPECT_EQ(distance(model, straight), 0);
      }
    }
  }
}

TEST_F(Resume, AfterAnExceptionInAStep) {
  const auto fit = [](Net& model, const std::string& run, bool fails) {
    seed_everything(0);
    model.dropout = 0.3;
    Trainer trainer(quiet({.devices = 2, .max_epochs = 2, .run_name = run}));
    trainer.add<OnExceptionCheckpoint>();
    trainer.add<LambdaCallback>({.on_before_backward = [&](Context& ctx) {
      require(!fails || ctx.rank() == 0 || ctx.global_step() != 5, "all is well");
    }});
    trainer.fit(model, loader_of(24), {.ckpt_path = "last"});
  };
  Net straight;
  Net model;
  fit(straight, "whole", false);
  EXPECT_ERROR("rank 1 failed in on_before_backward", fit(model, "parts", true));
  fit(model, "parts", false);
  EXPECT_EQ(said("on_exception.ckpt\", at step 5"), 1);
  EXPECT_EQ(distance(model, straight), 0);
}

TEST_F(Resume, AStepperEqualsFitAndResumes) {
  Net by_fit;
  Trainer(quiet({.max_epochs = 1})).fit(by_fit, loader_of(24));
  std::vector<Example> all;
  for (const Example& batch : loader_of(24).epoch()) all.push_back(batch);
  for (const int until : {2, 6}) {
    Net model;
    Trainer trainer(logged({.max_steps = until}));
    auto stepper = trainer.stepper(model, {.ckpt_path = "last"});
    EXPECT_EQ(stepper.global_step(), until == 2 ? 0 : 2);
    while (!stepper.should_stop()) EXPECT_TRUE(stepper.step(all.at(stepper.global_step())).defined());
    if (until == 6) {
      EXPECT_TRUE(stepper.validate(loader_of(5)).metrics.contains("val_loss"));
    }
    EXPECT_EQ(stepper.finish().stop_reason, StopReason::max_steps);
    EXPECT_EQ(distance(model, by_fit) == 0, until == 6);
    EXPECT_ERROR("has finished", stepper.step(all[0]));
  }
}

TEST_F(Resume, ResizedParametersKeepTheirOptimizerState) {
  struct Points : Model<> {
    torch::Tensor points = register_parameter("points", torch::arange(3.0).unsqueeze(1));
    torch::Tensor training_step(const Batch& /*batch*/, Context& /*ctx*/) override {
      return (points - 5).square().sum();
    }
    void on_train_batch_end(Context& ctx) override {
      const torch::Tensor rows = torch::tensor({2, 0, 1, 2});
      if (ctx.global_step() == 2) ctx.replace_parameter(points, points.index_select(0, rows), rows);
    }
    Optimizers configure_optimizers(Context& /*ctx*/) override { return optim::Adam(parameters(), 0.1); }
  };
  Points straight;
  Points resumed;
  Points part;
  Trainer(quiet({.devices = 2, .max_steps = 6})).fit(straight, loader_of(80));
  Trainer(logged({.devices = 2, .max_steps = 3})).fit(part, loader_of(80));
  Trainer(logged({.devices = 2, .max_steps = 6})).fit(resumed, loader_of(80), {.ckpt_path = "last"});
  EXPECT_EQ(distance(resumed, straight), 0);
  EXPECT_NEAR(straight.points[0].item<double>(), 2.6,
              0.01);  // Six steps of about 0.1, none from a fresh start.
  EXPECT_TRUE(straight.points[0].equal(straight.points[3]));
}

TEST_F(Resume, TheFixtureOfFormatOneGoesOnAsItsRunWouldHave) {
  const auto fit = [](Net& model, const std::string& run, int steps) {
    seed_everything(0);
    Trainer trainer(logged({.log_every_n_steps = 2, .max_epochs = 2, .max_steps = steps, .run_name = run}));
    trainer.add<ModelCheckpoint>({.monitor = minimize("val_loss"), .save_last = true});
    return trainer.fit(model, noisy_loader(0), loader_of(7), {.ckpt_path = "last"});
  };
  fs::create_directory("runs");
  fs::copy(data_file("format-1"), "runs/old", fs::copy_options::recursive);
  Restless straight(2);
  Restless resumed(2);
  const FitResult whole = fit(straight, "whole", -1);
  const FitResult rest = fit(resumed, "old", -1);
  EXPECT_EQ(said("at step 20"), 1);
  EXPECT_LT(distance(resumed, straight), 1e-5);  // It was written on another machine.
  EXPECT_EQ(std::ranges::count(read_text(rest.log_dir / "metrics.csv"), '\n'),
            std::ranges::count(read_text(whole.log_dir / "metrics.csv"), '\n'));
  EXPECT_EQ(files_in(rest.log_dir / "checkpoints").size(), 2);
}

}  // namespace
}  // namespace fulmen::testing
