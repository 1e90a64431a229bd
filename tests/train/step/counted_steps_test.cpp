#include <fulmen/data/stream.h>
#include <fulmen/trainer/recompute.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using CountedSteps = Sandbox;

TEST_F(CountedSteps, ADirectStepOfAnyOptimizerCounts) {
  for (const std::string kind : {"SGD", "Adam", "RMSprop"}) {
    Adder model;
    model.automatic_optimization = false;
    model.optimizers = [&](Context&) { return optimizer_named(kind, model.parameters(), 0.1); };
    int steps = 0;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      ctx.backward(model.loss(x));
      if (ctx.batch_idx() % 2 == 0) return torch::Tensor();
      ctx.optimizers()[0].step();
      ++steps;
      return torch::Tensor();
    };
    EXPECT_EQ(Trainer(quiet({.max_epochs = 6, .max_steps = 6})).fit(model, ones()).global_step, 6) << kind;
    EXPECT_EQ(steps, 6) << kind;
  }
}

/// The rate of each step of a fit on `data`. The first is 1.
std::vector<double> rates_of(const Warmup& warmup, const Loader<torch::Tensor>& data, std::int64_t steps,
                             const ScheduleOptions& timing = {}, const fs::path& from = {}) {
  Adder model;
  std::vector<double> rates;
  model.optimizers = [&](Context&) {
    return Optimizers(torch::optim::SGD(model.parameters(), 1), warmup, timing);
  };
  model.step = [&](const torch::Tensor& x, Context& ctx) {
    rates.push_back(ctx.optimizers()[0].param_groups()[0].options().get_lr());
    return model.loss(x);
  };
  Trainer trainer(quiet({.max_steps = steps}));
  trainer.fit(model, data, {.ckpt_path = from});
  trainer.save_checkpoint("end.ckpt");
  return rates;
}

TEST_F(CountedSteps, AWarmupCountsStepsOrEpochsAsItsOptionSays) {
  using Rates = std::vector<double>;
  const ExponentialLR halving({.gamma = 0.5});
  const Warmup by_steps({.start_factor = 0, .steps = 4}, halving);
  const Warmup by_epochs({.epochs = 2, .start_factor = 0}, halving);
  const auto endless = stream_loader([] { return torch::ones({1}); });
  EXPECT_EQ(rates_of(Warmup({.steps = 10}), endless, 101).back(), 1);
  EXPECT_EQ(rates_of(by_steps, endless, 7), (Rates{0, 0.25, 0.5, 0.75, 1, 1, 1}));
  EXPECT_EQ(rates_of(by_steps, ones(3), 10), (Rates{0, 0.25, 0.5, 0.75, 1, 1, 0.5, 0.5, 0.5, 0.25}));
  EXPECT_EQ(rates_of(by_steps, ones(2), 7), (Rates{0, 0.25, 0.5, 0.75, 1, 1, 0.5}));
  EXPECT_EQ(rates_of(by_steps, ones(3), 7, {.interval = Interval::step}),
            (Rates{0, 0.25, 0.5, 0.75, 1, 0.5, 0.25}));
  EXPECT_EQ(rates_of(by_epochs, ones(2), 7), (Rates{0, 0, 0.5, 0.5, 1, 1, 0.5}));
  EXPECT_EQ(rates_of(by_epochs, ones(2), 7, {.interval = Interval::step}),
            (Rates{0, 0, 0.5, 0.5, 1, 0.5, 0.25}));
  rates_of(by_steps, ones(3), 2);
  EXPECT_EQ(rates_of(by_steps, ones(3), 7, {}, "end.ckpt"), (Rates{0.5, 0.75, 1, 1, 0.5}));
  EXPECT_ERROR("both epochs and steps are set", Warmup({.epochs = 1, .steps = 1}));
}

TEST_F(CountedSteps, ALayerThatWasNeverRegisteredIsRefusedAndPointsAreNot) {
  torch::nn::Linear forgotten(1, 1);
  Adder model;
  model.step = [&](const torch::Tensor& x, Context&) { return model.loss(forgotten(x)); };
  EXPECT_ERROR("never trained: float32[1], float32[1, 1]; register each layer",
               Trainer(quiet({.max_epochs = 1})).fit(model, ones()));

  // The slope of w x^2 / 2 at the point 1 is w, and the loss is minus that.
  const torch::Tensor points = torch::ones({1}).requires_grad_();
  Adder informed;
  informed.step = [&](const torch::Tensor& /*x*/, Context&) {
    return -torch::autograd::grad({informed.w * points.square() / 2}, {points}, {}, true, true)[0].sum();
  };
  Trainer(quiet({.max_epochs = 2})).fit(informed, ones());
  EXPECT_EQ(informed.value(), 8);
}

TEST_F(CountedSteps, AHookWithinRecomputeActsOnce) {
  const auto reverse = [](const torch::Tensor& gradient) { return -gradient; };
  for (int place = 0; place < 4; ++place) {
    const torch::Tensor leaf = torch::ones({}).requires_grad_();
    const torch::Tensor captured = leaf * 1;
    const auto function = [=](const torch::Tensor& input) {
      const torch::Tensor inner = input + (2 * captured);
      std::array{input, leaf, inner, captured}.at(place).register_hook(reverse);
      return inner + (0 * leaf);
    };
    recompute(function, leaf * 1).backward();
    EXPECT_EQ(leaf.grad().item<double>(), (std::array{1, -3, -3, -1}.at(place))) << place;
  }
}

}  // namespace
}  // namespace fulmen::testing
