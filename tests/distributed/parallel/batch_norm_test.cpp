#include <fulmen/checkpoint/weights.h>
#include <fulmen/trainer/recompute.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using BatchNorm = Sandbox;

struct Normed : Model<torch::Tensor> {
  using Loss = std::function<torch::Tensor(Normed&, const torch::Tensor&)>;
  explicit Normed(Loss given) : loss(std::move(given)) {
    torch::manual_seed(0);
    head->reset_parameters();
  }

  torch::Tensor training_step(const torch::Tensor& x, Context& /*ctx*/) override { return loss(*this, x); }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 0.1); }

  torch::nn::BatchNorm1d first = register_module("first", torch::nn::BatchNorm1d(4));
  torch::nn::Conv1d head = register_module("head", torch::nn::Conv1d(4, 4, 1));
  torch::nn::BatchNorm1d second = register_module("second", torch::nn::BatchNorm1d(4));
  Loss loss;
};

torch::Tensor through_both(Normed& net, const torch::Tensor& x) {
  return (net.second(net.head(net.first(x)).tanh()) - 1).sin().mean();
}

/// Eight samples near 250, and then five near 300.
torch::Tensor far_apart() {
  return torch::arange(13 * 12.0).sin().view({13, 4, 3}) + 250 +
         (torch::arange(13).ge(8) * 50).view({13, 1, 1});
}

/// The largest difference from LibTorch's own loop, on whole batches.
double error_on_ranks(const Normed::Loss& loss, TrainerOptions options, std::int64_t batch_size) {
  Normed plain(loss);
  torch::optim::SGD optimizer(plain.parameters(), 0.1);
  for (const torch::Tensor& x : far_apart().split(batch_size * options.devices.count().value_or(1))) {
    optimizer.zero_grad();
    loss(plain, x).backward();
    optimizer.step();
  }
  Normed split(loss);
  options.max_epochs = 1;
  Trainer(quiet(options)).fit(split, tensor_loader(far_apart(), {.batch_size = batch_size}));
  double error = 0;
  for (const auto& item : state_dict(plain)) {
    const torch::Tensor right = item->to(torch::kDouble);
    error = std::max(
        error, ((state_dict(split)[item.key()] - right).abs() / (1 + right.abs())).max().item<double>());
  }
  return error;
}

TEST_F(BatchNorm, LibTorchsLayersUseAllRanksSamples) {
  EXPECT_LT(error_on_ranks(through_both, {.devices = 2}, 7), 1e-4);
  EXPECT_LT(error_on_ranks(through_both, {.compile = true, .devices = 2, .shard = Shard::optimizer}, 7),
            1e-4);
  // The last batch has one sample, so two ranks have none.
  EXPECT_LT(error_on_ranks(through_both, {.devices = 3}, 2), 1e-3);
  EXPECT_GT(error_on_ranks(through_both, {.devices = 2, .sync_batchnorm = false}, 7), 0.1);
}

TEST_F(BatchNorm, RecomputationAndSecondDerivativesAgreeToo) {
  const auto recomputed = [](Normed& net, const torch::Tensor& x) {
    return recompute([&net](const torch::Tensor& input) { return through_both(net, input); }, x);
  };
  EXPECT_LT(error_on_ranks(recomputed, {.devices = 2}, 7), 1e-4);
  const auto penalty = [](Normed& net, const torch::Tensor& x) {
    const torch::Tensor input = x.sin().requires_grad_();
    const torch::Tensor score = net.second(net.head(net.first(input)).tanh()).sin().sum();
    return torch::autograd::grad({score}, {input}, {}, true, true)[0].square().mean();
  };
  EXPECT_LT(error_on_ranks(penalty, {.devices = 2}, 7), 1e-4);
  EXPECT_LT(error_on_ranks(penalty, {.devices = 3}, 2), 1e-3);
}

TEST_F(BatchNorm, NormsOfSingleSamplesStayOnTheirRank) {
  const auto instance = [](Normed& net, const torch::Tensor& x) {
    const torch::Tensor normal = torch::instance_norm(x.sin(), {}, {}, {}, {}, true, 0.1, 1e-5, false);
    const torch::Tensor folded = net.head(normal).view({1, -1, 3});
    return through_both(net, torch::batch_norm(folded, {}, {}, {}, {}, true, 0.1, 1e-2, false).view_as(x));
  };
  EXPECT_LT(error_on_ranks(instance, {.devices = 2}, 7), 1e-4);
}

TEST_F(BatchNorm, ASingleSampleHasTheSameGradientsInEitherLayout) {
  std::vector<torch::Tensor> weights;
  for (const bool channels_last : {false, true}) {
    torch::manual_seed(0);
    Adder model;
    const auto first = model.register_module("first", torch::nn::Conv2d(4, 4, 1));
    const auto last = model.register_module("last", torch::nn::Conv2d(4, 4, 1));
    model.step = [&](const torch::Tensor& x, Context&) {
      const torch::Tensor normal =
          torch::instance_norm(first->forward(x), {}, {}, {}, {}, true, 0.1, 1e-5, false);
      return last->forward(normal).sin().mean();
    };
    Trainer(quiet({.channels_last = channels_last, .max_steps = 1}))
        .fit(model, tensor_loader(torch::randn({1, 4, 4, 4})));
    weights.push_back(first->weight.detach());
  }
  EXPECT_TRUE(weights[1].allclose(weights[0], 1e-4, 1e-5));
}

TEST_F(BatchNorm, RanksThatReachOtherLayersAreNamedWithTheRemedy) {
  const auto branching = [](Normed& net, const torch::Tensor& x) {
    return (x.mean().item<double>() < 260 ? net.first(x) : net.second(x)).mean();
  };
  Normed model(branching);
  const std::string error = error_of([&] {
    Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, tensor_loader(far_apart(), {.batch_size = 7}));
  });
  EXPECT_TRUE(
      contains(error, "rank 1 is in batch norm over all ranks (second.weight; sync_batchnorm = false"));
}

}  // namespace
}  // namespace fulmen::testing
