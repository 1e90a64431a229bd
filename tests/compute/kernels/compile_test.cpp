#include <random>

#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

// Whatever a step does, `compile` gives the weights and logs of the plain run.
namespace fulmen::testing {
namespace {

constexpr const char* left_to_autograd = "compile leaves a step's backward pass to autograd";

class Compile : public Sandbox {
 protected:
  /// `prepare` sets up a new model and its Trainer, which then train on 22 samples in batches of 4.
  static void expect_as_plain(const std::function<void(Net&, Trainer&)>& prepare, TrainerOptions options = {},
                              double tolerance = 2e-5) {
    std::vector<torch::Tensor> weights;
    std::vector<std::vector<std::pair<std::int64_t, Metrics>>> rows;
    options.log_every_n_steps = 1;
    options.max_epochs = 3;
    for (const bool compile : {false, true}) {
      seed_everything(1);
      Net model;
      options.compile = options.tuned_kernels = compile;
      Trainer trainer(quiet(options));
      prepare(model, trainer);
      const Rows& logged_rows = trainer.add<Rows>();
      trainer.fit(model, loader_of(22), loader_of(6));
      weights.push_back(flat_weights(model).to(torch::kDouble));
      rows.push_back(logged_rows.rows);
      EXPECT_FALSE(model.fc2->bias.to(torch::kFloat).allclose(Net().fc2->bias, 0, 1e-3))
          << "nothing was trained";
    }
    EXPECT_LT((weights[0] - weights[1]).abs().max().item<double>(), tolerance);
    ASSERT_EQ(rows[0].size(), rows[1].size());
    ASSERT_FALSE(rows[0].empty());
    for (std::size_t i = 0; i < rows[0].size(); ++i) {
      for (const auto& [name, value] : rows[0][i].second)
        EXPECT_NEAR(rows[1][i].second.at(name), value, 10 * tolerance) << name;
    }
  }

  /// With `between` applied to the hidden layer.
  static void expect_as_plain_with(const std::function<torch::Tensor(const torch::Tensor&)>& between) {
    expect_as_plain([&](Net& model, Trainer&) { model.between = between; });
  }
};

struct RawDoubling : torch::autograd::Function<RawDoubling> {
  static torch::Tensor doubled(const torch::Tensor& x) {
    torch::Tensor result = x.contiguous().clone();
    for (float& element : std::span(result.data_ptr<float>(), result.numel())) element *= 2;
    return result;
  }
  static torch::Tensor forward(torch::autograd::AutogradContext* /*ctx*/, const torch::Tensor& x) {
    return doubled(x);
  }
  static std::vector<torch::Tensor> backward(torch::autograd::AutogradContext* /*ctx*/,
                                             const std::vector<torch::Tensor>& gradients) {
    return {doubled(gradients[0])};
  }
};

struct NegationInPlace : torch::autograd::Function<NegationInPlace> {
  static torch::Tensor forward(torch::autograd::AutogradContext* ctx, const torch::Tensor& x) {
    ctx->mark_dirty({x.neg_()});
    return x;
  }
  static std::vector<torch::Tensor> backward(torch::autograd::AutogradContext* /*ctx*/,
                                             const std::vector<torch::Tensor>& gradients) {
    return {-gradients[0]};
  }
};

TEST_F(Compile, FollowsHostValuesBranchesAndShapes) {
  double gain = 0;
  expect_as_plain([&](Net& model, Trainer& trainer) {
    gain = 1;
    trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context&) { gain *= 1.03; }});
    model.between = [&](const torch::Tensor& x) { return x * gain; };
  });
  expect_as_plain([](Net& model, Trainer&) {
    model.step = [&](const Example& batch, Context& ctx) {
      return ctx.global_step() == 15 ? model.loss(batch).sqrt() * 3 : model.loss(batch);
    };
  });
  expect_as_plain_with([](const torch::Tensor& x) { return x / (1 + x.abs().max().item<double>()); });
  expect_as_plain_with(
      [](const torch::Tensor& x) { return x + x.masked_select(x > 0.2).square().sum() / 100; });
  EXPECT_EQ(said(left_to_autograd), 0);
}

TEST_F(Compile, KeepsDropoutAndBatchNorm) {
  expect_as_plain([](Net& model, Trainer&) {
    model.dropout = 0.3;
    model.between = [norm = model.register_module("norm", torch::nn::BatchNorm1d(8))](
                        const torch::Tensor& x) mutable { return norm->forward(x); };
    model.optimizers = [&](Context&) { return torch::optim::SGD(model.parameters(), 0.02); };
  });
  EXPECT_EQ(said(left_to_autograd), 0);
}

TEST_F(Compile, LeavesACustomFunctionToAutogradAndSaysSoOnce) {
  expect_as_plain_with([](const torch::Tensor& x) { return RawDoubling::apply(x); });
  EXPECT_EQ(said(left_to_autograd), 1);
  EXPECT_EQ(said("RawDoubling"), 1);
  expect_as_plain_with([](const torch::Tensor& given) {
    torch::Tensor x = given * 1;
    NegationInPlace::apply(x.narrow(1, 0, 2));
    return x;
  });
  EXPECT_EQ(said("NegationInPlace"), 1);
}

TEST_F(Compile, LeavesTensorHooksToAutogradAndSaysSoOnce) {
  const auto halve = [](const torch::Tensor& gradient) { return gradient / 2; };
  expect_as_plain_with([&](const torch::Tensor& x) {
    if (x.requires_grad()) x.register_hook(halve);
    return x;
  });
  EXPECT_EQ(said("because of a hook at"), 1);
  expect_as_plain([&](Net& model, Trainer&) { model.fc1->weight.register_hook(halve); });
  EXPECT_EQ(said("because of a hook on a parameter"), 1);
  auto accumulator = torch::autograd::impl::grad_accumulator(torch::zeros({}).requires_grad_());
  expect_as_plain([&](Net& model, Trainer&) {
    accumulator = torch::autograd::impl::grad_accumulator(model.fc1->bias);
    accumulator->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [](const std::vector<torch::Tensor>& outputs, const std::vector<torch::Tensor>& /*inputs*/) {
          return outputs;
        }));
  });
  EXPECT_EQ(said("because of a hook on a parameter"), 2);
}

TEST_F(Compile, UsesTheWeightsOfTheForwardPassAfterSetData) {
  expect_as_plain([](Net& model, Trainer&) {
    const torch::Tensor weight = model.register_parameter("binary", torch::randn({8, 8}));
    model.between = [weight](const torch::Tensor& x) {
      const torch::Tensor real = weight.data();
      weight.set_data(real.sign() / 8);
      torch::Tensor y = torch::linear(x, weight, torch::zeros({8}));
      weight.set_data(real);
      return y;
    };
  });
}

TEST_F(Compile, TakesSparseLeavesAndRefusesAComplexLoss) {
  expect_as_plain([](Net& model, Trainer&) {
    model.between = [](const torch::Tensor& x) {
      return torch::eye(8).to_sparse_csr().requires_grad_().mm(x.t()).t();
    };
  });
  Net model;
  model.step = [&](const Example& batch, Context&) { return model.loss(batch).to(torch::kComplexFloat); };
  EXPECT_ERROR("real scalar", Trainer(quiet({.compile = true, .max_steps = 1})).fit(model, loader_of(4)));
}

TEST_F(Compile, SeesTheUsersMemoryAndLeavesKeptActivationsAlone) {
  std::array<float, 8> memory{};
  expect_as_plain([&](Net& model, Trainer& trainer) {
    memory = {};
    trainer.add<LambdaCallback>(
        {.on_train_batch_start = [&](Context& ctx) { memory.at(ctx.global_step() % 8) += 0.1F; }});
    model.between = [&](const torch::Tensor& x) { return x + torch::from_blob(memory.data(), {8}); };
  });
  std::vector<torch::Tensor> kept;
  expect_as_plain([&](Net& model, Trainer&) {
    kept.clear();
    model.between = [&](const torch::Tensor& x) {
      kept.push_back(x.detach());
      return x + kept[kept.size() / 2].mean(0);
    };
  });
}

TEST_F(Compile, AllowsWhatLibTorchAllowsInPlace) {
  expect_as_plain([](Net& model, Trainer&) {
    const torch::Tensor frozen = torch::eye(8).roll(1, 0) / 2;
    model.between = [frozen](const torch::Tensor& given) {
      torch::Tensor x = given * 1;
      x += torch::linear(x, frozen).relu_();
      x.select(1, 0).mul_(2);
      return x;
    };
  });
}

TEST_F(Compile, FollowsFreezingPruningAndReplacedParameters) {
  expect_as_plain([](Net& model, Trainer& trainer) {
    trainer.add<LambdaCallback>({.on_train_epoch_start = [&](Context& ctx) {
      model.fc1->weight.requires_grad_(ctx.current_epoch() != 1);
    }});
  });
  expect_as_plain([](Net&, Trainer& trainer) { trainer.add<ModelPruning>({.amount = 0.2}); });
  expect_as_plain([](Net& model, Trainer& trainer) {
    trainer.add<LambdaCallback>({.on_train_epoch_end = [&](Context& ctx) {
      const auto wider = [&](const torch::Tensor& parameter, std::int64_t dim) {
        ctx.replace_parameter(parameter, torch::cat({parameter, parameter.narrow(dim, 0, 1) / 2}, dim));
      };
      if (ctx.current_epoch() > 0) return;
      wider(model.fc1->weight, 0);
      wider(model.fc1->bias, 0);
      wider(model.fc2->weight, 1);
    }});
  });
}

TEST_F(Compile, WorksWithAccumulationClippingPrecisionAndRanks) {
  const auto as_it_is = [](Net&, Trainer&) {};
  expect_as_plain(as_it_is, {.accumulate_grad_batches = 4, .gradient_clip_val = 0.1});
  expect_as_plain(as_it_is, {.precision = Precision::bf16_mixed});
  expect_as_plain(as_it_is, {.precision = Precision::fp16_mixed});
  expect_as_plain(as_it_is, {.precision = Precision::fp64}, 1e-12);
  expect_as_plain(as_it_is, {.accumulate_grad_batches = 2, .devices = 2});
  EXPECT_EQ(said(left_to_autograd), 0);
}

TEST_F(Compile, StepsAdamAndAdamWAsLibTorchDoes) {
  expect_as_plain([](Net& model, Trainer&) {
    model.optimizers = [&](Context&) {
      return torch::optim::Adam(model.parameters(), torch::optim::AdamOptions(0.01).weight_decay(0.1));
    };
  });
  expect_as_plain([](Net& model, Trainer&) {
    model.optimizers = [&](Context&) {
      return torch::optim::AdamW(model.parameters(), torch::optim::AdamWOptions(0.01).weight_decay(0.5));
    };
  });
}

/// A graph of random layers, each of which takes any two earlier results.
void add_random_layers(Net& model, unsigned seed) {
  std::vector<torch::nn::Linear> layers;
  layers.reserve(3);
  for (int i = 0; i < 3; ++i)
    layers.emplace_back(model.register_module("extra" + std::to_string(i),
                                              torch::nn::Linear(torch::nn::LinearOptions(8, 8).bias(i > 0))));
  const torch::Tensor table = model.register_parameter("table", torch::randn({4, 8}) / 4);
  model.optimizers = [&](Context&) { return torch::optim::SGD(model.parameters(), 0.02); };
  model.between = [=](const torch::Tensor& input) mutable {
    std::mt19937 dice(seed);
    std::vector<torch::Tensor> results = {input};
    for (int i = 0; i < 9; ++i) {
      const torch::Tensor a =
          results[results.size() - 1 - (dice() % std::min<std::size_t>(results.size(), 2))];
      const torch::Tensor b = results[dice() % results.size()];
      torch::nn::Linear& layer = layers[dice() % layers.size()];
      const torch::Tensor classes = torch::arange(a.size(0)) % 4;
      const std::vector<std::function<torch::Tensor()>> kinds = {
          [&] { return layer(a); },
          [&] { return layer(a.unsqueeze(1).expand({-1, 2, -1})).mean(1); },
          [&] { return layer(a).relu() + b; },
          [&] { return (a * b).tanh(); },
          [&] { return torch::cat({a.chunk(2, 1)[1], b.chunk(2, 1)[0]}, 1); },
          [&] { return a.mm(b.t()).softmax(1).mm(b); },
          [&] { return a + table[0] + torch::embedding(table, classes); },
          [&] { return a * torch::cross_entropy_loss(b, classes) / 2; },
          [&] { return torch::gelu(a.to(torch::kDouble)).to(torch::kFloat) - b.detach(); }};
      results.push_back(kinds[dice() % kinds.size()]());
    }
    return results.back().tanh();
  };
}

TEST_F(Compile, RandomNetworksTrainAlike) {
  for (unsigned seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    expect_as_plain([&](Net& model, Trainer&) { add_random_layers(model, seed); },
                    {.accumulate_grad_batches = 1 + (seed % 2)});
  }
  EXPECT_EQ(said(left_to_autograd), 0);
}

TEST_F(Compile, APlannedPassGivesTheBitsOfAutogradsOwn) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    const auto fit = [&](bool hooked) {
      seed_everything(1);
      Net model;
      add_random_layers(model, seed);
      if (hooked) model.fc2->bias.register_hook([](const torch::Tensor&) {});
      Trainer(quiet({.compile = true, .max_epochs = 2})).fit(model, loader_of(22));
      return flat_weights(model);
    };
    EXPECT_TRUE(fit(false).equal(fit(true))) << seed;
  }
  EXPECT_EQ(said(left_to_autograd), 10);
}

}  // namespace
}  // namespace fulmen::testing
