#include "support/support.h"

namespace fulmen::testing {
namespace {

using Prediction = Sandbox;

/// It chooses one of four actions, and its steps have noise.
struct Policy : Adder {
  Policy() {
    step = [this](const torch::Tensor& x, Context&) { return loss(x * torch::rand({})); };
  }
  void predict_step(const torch::Tensor& /*x*/, Context& ctx) override {
    ctx.collect("action", torch::randint(4, {1}));
  }
};

/// The actions of as many steps.
torch::Tensor act(Stepper<torch::Tensor>& stepper, int steps) {
  std::vector<torch::Tensor> actions;
  for (int i = 0; i < steps; ++i) {
    actions.push_back(stepper.predict(torch::ones({1})).at("action"));
    stepper.step(torch::ones({1}));
  }
  return torch::cat(actions);
}

TEST_F(Prediction, AUniformPolicyChoosesEachActionAndLeavesTheFitAlone) {
  Policy acting;
  torch::manual_seed(0);
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(acting);
  std::vector<torch::Tensor> actions;
  actions.reserve(1000);
  for (int i = 0; i < 1000; ++i) actions.push_back(stepper.predict(torch::ones({1})).at("action"));
  // The counts are 250, with a standard deviation of 14.
  EXPECT_LT((torch::cat(actions).bincount({}, 4) - 250).abs().max().item<int>(), 60);
  act(stepper, 5);
  stepper.finish();

  torch::manual_seed(0);
  double sum = 0;
  for (int i = 0; i < 5; ++i) sum += torch::rand({}).item<double>();
  EXPECT_NEAR(acting.value(), sum, 1e-6);
}

TEST_F(Prediction, AResumeGoesOnWithTheSameNumbers) {
  Policy whole;
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(whole);
  const torch::Tensor before = act(stepper, 20);
  stepper.save_checkpoint("half.ckpt");
  const torch::Tensor after = act(stepper, 20);
  stepper.finish();
  EXPECT_FALSE(after.equal(before));

  torch::manual_seed(7);
  Policy resumed;
  auto second = trainer.stepper(resumed, {.ckpt_path = "half.ckpt"});
  EXPECT_TRUE(act(second, 20).equal(after));
}

}  // namespace
}  // namespace fulmen::testing
