#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

// A resume applies what the user has changed, and keeps what the run has.
namespace fulmen::testing {
namespace {

using Changes = Sandbox;
using Configure = std::function<Optimizers(const std::vector<torch::Tensor>&)>;

/// The weight once an `Adder` has gone on to that step, at two steps an epoch.
double adder_at(std::int64_t steps, const std::string& run, const Configure& configure) {
  Adder model;
  model.score = [](Context&) { return 1.0; };
  model.optimizers = [&](Context&) { return configure(model.parameters()); };
  Trainer(logged({.max_steps = steps, .run_name = run})).fit(model, ones(2), ones(), {.ckpt_path = "last"});
  return model.value();
}

Configure sgd(const torch::optim::SGDOptions& options,
              const std::function<std::vector<Schedule>()>& schedules = {}) {
  return [=](const std::vector<torch::Tensor>& all) {
    return Optimizers{ScheduledOptimizer(torch::optim::SGD(all, options),
                                         schedules ? schedules() : std::vector<Schedule>())};
  };
}

auto decay(double gamma) {
  return [gamma] { return std::vector<Schedule>{{ExponentialLR({.gamma = gamma})}}; };
}

std::vector<Schedule> halving_plateau() {
  return {{ReduceLROnPlateau({.factor = 0.5, .monitor = minimize("score"), .patience = 0})}};
}

TEST_F(Changes, ANewRateOrScheduleHoldsFromTheResumeOn) {
  // Each has the first four steps, and then the next four.
  const std::vector<std::tuple<Configure, Configure, double>> cases = {
      {sgd(1), sgd(0.25), 4 + 1},
      {sgd(1), sgd(torch::optim::SGDOptions(1).momentum(0.5)), 4 + 1 + 1.5 + 1.75 + 1.875},
      {sgd(1, decay(0.5)), sgd(4, decay(0.5)), 2 + 1 + 2 + 1},
      {sgd(1, decay(0.5)), sgd(1, decay(2)), 2 + 1 + 8 + 16},
      {sgd(1, halving_plateau), sgd(4, halving_plateau), 2 + 2 + 4 + 2}};
  for (int number = 0; const auto& [first, second, weight] : cases) {
    const std::string run = std::to_string(number++);
    adder_at(4, run, first);
    adder_at(5, run, second);  // The change is made once.
    EXPECT_EQ(adder_at(8, run, second), weight) << run;
  }
}

TEST_F(Changes, AnOptionThatNeedsMoreStateStartsItAtZero) {
  const auto rmsprop = [](double momentum) -> Configure {
    return [=](const std::vector<torch::Tensor>& all) {
      return Optimizers(
          torch::optim::RMSprop(all, torch::optim::RMSpropOptions(1).alpha(0).eps(0).momentum(momentum)));
    };
  };
  adder_at(2, "run", rmsprop(0));
  EXPECT_EQ(adder_at(4, "run", rmsprop(0.5)), 2 + 1 + 1.5);
}

TEST_F(Changes, ARateThatAHookHasSetStays) {
  for (const int steps : {4, 8}) {
    Adder model;
    Trainer trainer(logged({.max_steps = steps}));
    trainer.add<LambdaCallback>({.on_step_end = [](Context& ctx) {
      if (ctx.global_step() == 2) ctx.optimizers()[0].param_groups()[0].options().set_lr(0.5);
    }});
    trainer.fit(model, ones(), {.ckpt_path = "last"});
    EXPECT_EQ(model.value(), 1 + (0.5 * steps));
  }
}

TEST_F(Changes, TheFactorsOfSeveralSchedulersMultiply) {
  const auto both = [] {
    std::vector<Schedule> all = halving_plateau();
    all.emplace_back(StepLR({.gamma = 3, .step_size = 3}), ScheduleOptions{.interval = Interval::step});
    return all;
  };
  const double sum = 1 + 1 + 1 + 3 + 1.5 + 1.5 + 2.25 + 2.25;
  EXPECT_EQ(adder_at(8, "whole", sgd(1, both)), sum);
  adder_at(5, "parts", sgd(1, both));
  EXPECT_EQ(adder_at(8, "parts", sgd(1, both)), sum);
}

TEST_F(Changes, WhatTheProgramNowFreezesOrThawsWinsAndAHooksFreezeStays) {
  const auto fit = [](bool freezes_first_layer, int epochs) {
    Net model;
    model.fc1->weight.requires_grad_(!freezes_first_layer);
    Trainer trainer(logged({.max_epochs = epochs}));
    trainer.add<LambdaCallback>({.on_step_end = [&](Context& ctx) {
      if (ctx.global_step() == 1) model.fc2->bias.requires_grad_(false);
    }});
    trainer.fit(model, loader_of(8), {.ckpt_path = "last"});
    return std::pair(model.fc1->weight, model.fc2->bias);
  };
  const auto frozen = fit(true, 1);
  const auto thawed = fit(false, 2);
  const auto frozen_again = fit(true, 3);
  EXPECT_FALSE(thawed.first.equal(frozen.first));
  EXPECT_TRUE(frozen_again.first.equal(thawed.first));
  EXPECT_TRUE(frozen_again.second.equal(frozen.second));
}

TEST_F(Changes, RegisteredStateThatDiffersBetweenRanksComesBackToEach) {
  for (const int epochs : {1, 2}) {
    Adder model;
    double seen = 0;
    model.register_state("seen", seen);
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      return model.loss(x * (seen += ctx.rank() + 1));
    };
    Trainer(logged({.devices = 2, .max_epochs = epochs})).fit(model, ones(), {.ckpt_path = "last"});
    EXPECT_EQ(model.value(), 1.5 * (epochs == 1 ? 1 + 2 : 1 + 2 + 3 + 4));
  }
}

TEST_F(Changes, AnExceptionsCheckpointCountsNoBatchTwice) {
  for (const int accumulate : {1, 3}) {
    const auto fit = [&](bool fails) {
      Adder model;
      int calls = 0;
      model.register_state("calls", calls);
      const torch::Tensor sum = model.register_buffer("sum", torch::zeros({}));
      model.step = [&](const torch::Tensor& x, Context&) { return sum.add_(++calls), model.loss(x); };
      Trainer trainer(quiet(
          {.accumulate_grad_batches = accumulate, .max_epochs = 1, .run_name = std::to_string(accumulate)}));
      trainer.add<OnExceptionCheckpoint>();
      trainer.add<LambdaCallback>({.on_after_backward = [&](Context& ctx) {
        require(!fails || ctx.batch_idx() != 4, "all is well");
      }});
      trainer.fit(model, ones(6), {.ckpt_path = "last"});
      return std::pair(calls, sum.item<int>());
    };
    EXPECT_ERROR("all is well", fit(true));
    EXPECT_EQ(fit(false), std::pair(6, 21));
  }
}

TEST_F(Changes, ALoopsValueHasTheSameStepAfterAResume) {
  const auto rows_from = [](const fs::path& ckpt_path, bool logs_before_saving) {
    Adder model;
    Trainer trainer(quiet({}));
    const auto& logger = trainer.add<Rows>();
    trainer.add<LambdaCallback>({.on_step_end = [&](Context& ctx) {
      if (ctx.global_step() == 20 && !logs_before_saving)
        ctx.save_checkpoint("20.ckpt", {.timing = SaveTiming::after_hook});
    }});
    auto stepper = trainer.stepper(model, {.ckpt_path = ckpt_path});
    while (stepper.global_step() < 20) stepper.step(torch::ones({1}));
    if (ckpt_path.empty() || !logs_before_saving) stepper.log("residual", 1);
    if (ckpt_path.empty() && logs_before_saving) stepper.save_checkpoint("20.ckpt");
    stepper.step(torch::ones({1}));
    return logger.rows;
  };
  for (const bool logs_before_saving : {false, true}) {
    for (const char* from : {"", "20.ckpt"}) {
      const auto rows = rows_from(from, logs_before_saving);
      ASSERT_EQ(rows.size(), 1);
      EXPECT_EQ(rows.front().first, 20) << from << logs_before_saving;
    }
  }
}

TEST_F(Changes, OptimizerStateThatHasNoPlaceIsRefused) {
  struct Plain : torch::optim::Optimizer {
    struct NoOptions : torch::optim::OptimizerCloneableOptions<NoOptions> {};
    explicit Plain(const std::vector<torch::Tensor>& all) : Optimizer(all, std::make_unique<NoOptions>()) {}
    torch::Tensor step(LossClosure /*closure*/) override { return {}; }
  };
  const Configure adam = [](const auto& all) { return Optimizers(torch::optim::Adam(all)); };
  adder_at(2, "run", adam);
  const fs::path file = "runs/run/checkpoints/epoch=0-step=2.ckpt";
  // As Lightning writes it, with no class.
  Value saved = read_checkpoint(file);
  const Value state = saved.at("optimizer_states").as_list().front();
  const auto rewrite = [&](const Value& states) {
    saved["optimizer_states"] =
        Value::List{Value(Value::Dict{{"state", states}, {"param_groups", state.at("param_groups")}})};
    write_checkpoint(saved, file);
  };
  rewrite(state.at("state"));
  EXPECT_ERROR("state for which Plain has no place",
               adder_at(4, "run", [](const auto& all) { return Optimizers(Plain(all)); }));
  rewrite(Value::Dict{{0, Value::Dict{{"exp_inf", torch::ones({})}}}});
  EXPECT_ERROR("Adam has no place: {\"exp_inf\"", adder_at(4, "run", adam));
}

}  // namespace
}  // namespace fulmen::testing
