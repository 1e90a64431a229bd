// A stepper's derivatives, against autograd by hand.
#include "support/support.h"

namespace fulmen::testing {
namespace {

using Derivatives = Sandbox;

struct Predicting : Net {
  void predict_step(const Batch& batch, Context& ctx) override { ctx.collect("y", forward(batch.data)); }
};

TEST_F(Derivatives, AnInputsGradientAndJacobianAreAutograds) {
  Predicting model;
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(model);
  stepper.step(samples(8));
  const torch::Tensor weights_gradient = model.fc1->weight.grad().clone();
  const Example batch = samples(5);
  const torch::Tensor x = batch.data.clone().requires_grad_();
  const torch::Tensor y = model.forward(x);

  const torch::NoGradGuard as_in_a_solver;
  const Example gradient = stepper.input_gradient(batch, batch.target);
  EXPECT_TRUE(gradient.data.allclose(torch::autograd::grad({y}, {x}, {batch.target}, true)[0]));
  EXPECT_FALSE(gradient.target.defined());
  const torch::Tensor jacobian = stepper.jacobian(batch).data;
  ASSERT_EQ(jacobian.sizes(), (std::vector<std::int64_t>{5, 3, 4}));
  for (std::int64_t i = 0; i < y.numel(); ++i) {
    const torch::Tensor unit = torch::eye(y.numel())[i].view_as(y);
    EXPECT_TRUE(
        jacobian[i / 3][i % 3].allclose(torch::autograd::grad({y}, {x}, {unit}, true)[0][i / 3], 1e-5, 1e-7));
  }
  EXPECT_TRUE(model.fc1->weight.grad().equal(weights_gradient));
  EXPECT_FALSE(batch.data.requires_grad());

  EXPECT_ERROR("give it that shape", stepper.input_gradient(batch, batch.data));
  EXPECT_ERROR("collected so far: y", stepper.jacobian(batch, "z"));
  model.between = [](const torch::Tensor& hidden) { return hidden + (0.01 * hidden.roll(2, 0)); };
  EXPECT_ERROR("depends on another's input", stepper.jacobian(batch));
  stepper.step(samples(8));
}

TEST_F(Derivatives, BackwardHasTheDropoutThatForwardShowed) {
  Predicting model;
  model.dropout = 0.5;
  model.optimizers = [&](Context&) { return torch::optim::SGD(model.parameters(), 1); };
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(model);
  const Example batch = samples(1);
  std::set<double> own_draws;
  for (int round = 0; round < 4; ++round) {
    const torch::Tensor weight = model.fc2->weight.detach().clone();
    const torch::Tensor bias = model.fc2->bias.detach().clone();
    const torch::Tensor y = stepper.forward(batch).at("y");
    own_draws.insert(torch::rand({}).item<double>());
    stepper.backward(torch::ones_like(y));
    // Each row of the weight has lost the layer's input, whichever of that was dropped.
    const torch::Tensor input = (weight - model.fc2->weight.detach())[0];
    EXPECT_TRUE(y[0].allclose(weight.mv(input) + bias, 1e-4, 1e-4)) << round;
    EXPECT_TRUE(model.fc2->bias.allclose(bias - 1));
  }
  EXPECT_EQ(own_draws.size(), 4);
  EXPECT_EQ(stepper.global_step(), 4);

  stepper.forward(batch);
  model.fc2->bias.detach().add_(1000);
  EXPECT_ERROR("other outputs in backward", stepper.backward(torch::ones({1, 3})));
}

struct ForceField : Net {
  void validation_step(const Batch& batch, Context& ctx) override {
    const torch::Tensor x = batch.data.clone().requires_grad_();
    ctx.log("force", torch::autograd::grad({forward(x).sum()}, {x})[0].mean());
  }
};

TEST_F(Derivatives, AModelThatDifferentiatesInValidationIsToldOfTheOption) {
  ForceField model;
  EXPECT_ERROR("gradients_in_evaluation", Trainer(quiet({})).validate(model, loader_of(4)));
  const torch::Tensor x = samples(4).data.requires_grad_();
  model.forward(x).sum().backward();
  EXPECT_NEAR(
      Trainer(quiet({.gradients_in_evaluation = true})).validate(model, loader_of(4)).metrics.at("force"),
      x.grad().mean().item<double>(), 1e-6);
}

}  // namespace
}  // namespace fulmen::testing
