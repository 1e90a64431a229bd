#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <fulmen/exported/exported_module.h>
#include <fulmen/trainer/recompute.h>
#include <fulmen/trainer/sync_batch_norm.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Recompute = Sandbox;
using Wrap =
    std::function<torch::Tensor(const std::function<torch::Tensor(torch::Tensor)>&, const torch::Tensor&)>;

torch::Tensor directly(const std::function<torch::Tensor(torch::Tensor)>& function, const torch::Tensor& x) {
  return function(x);
}

torch::Tensor twice(const std::function<torch::Tensor(torch::Tensor)>& function, const torch::Tensor& x) {
  return recompute(function, x);
}

/// All that one pass leaves behind, for a block with random numbers, statistics and a captured activation.
Value after_a_pass(const Wrap& wrap) {
  namespace nn = torch::nn;
  torch::manual_seed(0);
  nn::Sequential block(nn::Linear(4, 4), nn::BatchNorm1d(nn::BatchNormOptions(4).momentum(std::nullopt)),
                       nn::ReLU(nn::ReLUOptions(true)), nn::Dropout(0.5));
  const at::Generator own = at::detail::createCPUGenerator(1);
  const torch::Tensor calls = torch::zeros({});
  const torch::Tensor x = torch::randn({16, 4});
  const torch::Tensor context = block->forward(x);
  const auto inner = [=](const torch::Tensor& h) mutable {
    return block->forward(h) * torch::rand({4}, own);
  };
  const auto outer = [=](const torch::Tensor& h) {
    return wrap(inner, h) + (context * calls.add_(1).clone());
  };
  wrap(outer, wrap(outer, x)).square().mean().backward();

  Value::List left = {calls, torch::rand({}), torch::rand({}, own), to_value(block->buffers())};
  for (const torch::Tensor& parameter : block->parameters()) left.emplace_back(parameter.grad());
  return left;
}

void expect_close(Value got, Value wanted, double tolerance) {
  std::vector<torch::Tensor> expected;
  wanted.for_each_tensor([&](const torch::Tensor& tensor) { expected.push_back(tensor); });
  std::size_t next = 0;
  got.for_each_tensor([&](const torch::Tensor& tensor) {
    EXPECT_TRUE(tensor.allclose(expected.at(next++), tolerance, tolerance)) << "tensor " << next - 1;
  });
  EXPECT_EQ(next, expected.size());
}

TEST_F(Recompute, GivesTheSameGradientsAndLeavesNoOtherTrace) {
  expect_close(after_a_pass(twice), after_a_pass(directly), 1e-6);
}

TEST_F(Recompute, RunsAgainUnderTheAutocastOfTheFirstTime) {
  const auto gradient = [](const Wrap& wrap) {
    torch::manual_seed(0);
    torch::nn::Linear layer(16, 16);
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const torch::Tensor out =
        wrap([=](const torch::Tensor& x) mutable { return layer(x).tanh(); }, torch::randn({8, 16}));
    at::autocast::set_autocast_enabled(at::kCPU, false);
    at::autocast::clear_cache();
    EXPECT_EQ(out.scalar_type(), at::kBFloat16);
    out.sum().backward();
    return layer->weight.grad();
  };
  EXPECT_TRUE(gradient(twice).equal(gradient(directly)));
}

TEST_F(Recompute, KeepsNothingFromWithin) {
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> hidden;
  const auto function = [&](const torch::Tensor& x) {
    const torch::Tensor within = x.exp();
    hidden = within.storage().getWeakStorageImpl();
    return within.sin();
  };
  for (const bool recomputes : {false, true}) {
    const torch::Tensor out = (recomputes ? twice : directly)(function, torch::ones({3}).requires_grad_());
    EXPECT_EQ(hidden->expired(), recomputes);
  }
}

TEST_F(Recompute, TakesAndGivesMoreThanOneTensor) {
  const torch::Tensor a = torch::tensor({1., 2.}).requires_grad_();
  int hook_calls = 0;
  a.register_hook([&](const torch::Tensor&) { ++hook_calls; });
  const auto function = [](const std::vector<torch::Tensor>& in, double factor) {
    return std::tuple(in[0] * in[1] * factor, in[0].argmax(), in[0], in[1].exp(), factor);
  };
  const auto [product, place, same, unused, factor] = recompute(function, std::vector{a, a + 1}, 3.);
  EXPECT_EQ(std::pair(place.item<int>(), factor), std::pair(1, 3.));
  const torch::Tensor loss = (product + same).sum();
  EXPECT_TRUE(
      torch::autograd::grad({loss}, {a}, {}, /*retain_graph=*/true)[0].equal(torch::tensor({10., 16.})));
  loss.backward();
  EXPECT_TRUE(a.grad().equal(torch::tensor({10., 16.})));
  EXPECT_EQ(hook_calls, 2);
  EXPECT_ERROR("backward through the graph a second time", product.sum().backward());
}

TEST_F(Recompute, TakesSparseInputsAndGivesViewsOfOneTensor) {
  const auto gradient = [](bool recomputed) {
    const torch::Tensor x = torch::tensor({{1., -2.}, {-3., 4.}}).requires_grad_();
    const auto function = [](const torch::Tensor& links, const torch::Tensor& nodes) {
      const torch::Tensor hidden = links.mm(nodes);
      return std::pair(hidden, hidden[0]);
    };
    const torch::Tensor links = torch::eye(2).to_sparse();
    const auto [hidden, row] = recomputed ? recompute(function, links, x) : function(links, x);
    EXPECT_EQ(hidden.is_alias_of(row), !recomputed);
    (hidden.square().sum() + row.sum()).backward();
    return x.grad();
  };
  EXPECT_TRUE(gradient(true).equal(gradient(false)));
}

TEST_F(Recompute, SeesAChangeBehindANormAndOneInAFrozenWeight) {
  const torch::Tensor weight = torch::randn({8, 64}).requires_grad_();
  torch::Tensor frozen = torch::randn({64});
  const auto block = [&] { return torch::layer_norm(weight * frozen, {64}); };
  const torch::Tensor first = recompute(block).square().sum();
  frozen.add_(1e-6);
  EXPECT_ERROR("changed in place", first.backward());
  const torch::Tensor second = recompute(block).square().sum();
  frozen = torch::randn({64});
  EXPECT_ERROR("something else the second time", second.backward());
}

TEST_F(Recompute, RefusesWhatItCannotRepeat) {
  const torch::Tensor weight = torch::ones({3}).requires_grad_();
  double factor = 1;
  const auto scaled = [&](const torch::Tensor& x) { return x * weight * factor; };
  const auto backward_after = [&](const std::function<void(const torch::Tensor&)>& change) {
    const torch::Tensor x = torch::ones({3});
    const torch::Tensor loss = recompute(scaled, x).sum();
    change(x);
    loss.backward();
  };
  EXPECT_ERROR("changed in place", backward_after([](const torch::Tensor& x) { x.add_(1); }));
  EXPECT_ERROR("changed in place", backward_after([&](const torch::Tensor&) { weight.detach().add_(1); }));
  EXPECT_ERROR("something else the second time", backward_after([&](const torch::Tensor&) { factor = 2; }));
  EXPECT_ERROR("changes an input in place",
               recompute([](const torch::Tensor& x) { return x.relu_(); }, weight + 1));
  EXPECT_ERROR("no second derivative", torch::autograd::grad({recompute(scaled, weight).sum()}, {weight}, {},
                                                             true, /*create_graph=*/true));
}

TEST_F(Recompute, WorksOnRanksWithSyncBatchNormAndLogsOnce) {
  const auto fit = [](const Wrap& wrap, int ranks, bool compile) {
    Net model;
    const auto norm = model.register_module("norm", SyncBatchNorm(8));
    model.step = [&](const Example& batch, Context& ctx) {
      const auto block = [&](const torch::Tensor& x) {
        ctx.log("samples", static_cast<double>(x.size(0)),
                {.on_epoch = true, .on_step = false, .reduce_fx = Reduce::sum});
        return norm->forward(x).tanh();
      };
      return torch::mse_loss(model.fc2(wrap(block, wrap(block, model.fc1(batch.data)))), batch.target);
    };
    const FitResult result = Trainer(quiet({.compile = compile, .devices = ranks, .max_epochs = 1}))
                                 .fit(model, loader_of(20, {.batch_size = 6 / ranks}));
    EXPECT_EQ(result.metrics.at("samples"), 40);
    return Value::List{flat_weights(model), to_value(model.buffers())};
  };
  const Value expected = fit(directly, 1, false);
  for (const int ranks : {1, 3}) expect_close(fit(twice, ranks, ranks == 1), expected, 1e-4);
  EXPECT_EQ(said("compile leaves"), 0);
}

TEST_F(Recompute, AnExportedModelRecomputesTheSubmodulesThatAreNamed) {
  const auto pass = [](const std::vector<std::string>& names) {
    torch::manual_seed(0);
    auto model = load_exported(data_file("exported/block.pt2"), {.recompute = names});
    const torch::Tensor out = model->forward(torch::randn({5, 4}));
    const std::vector<torch::Tensor> parameters = model->parameters();
    Value::List left = {to_value(model->buffers())};
    model.reset();
    int recomputed = 0;
    for (std::vector open = {out.grad_fn().get()}; !open.empty();) {
      auto* node = open.back();
      open.pop_back();
      recomputed += node->name() == "RecomputeBackward" ? 1 : 0;
      for (const auto& edge : node->next_edges()) {
        if (edge.is_valid()) open.push_back(edge.function.get());
      }
    }
    EXPECT_EQ(recomputed > 0, !names.empty());
    out.square().sum().backward();
    for (const torch::Tensor& parameter : parameters) left.emplace_back(parameter.grad());
    return left;
  };
  expect_close(pass({"*"}), pass({}), 1e-6);
  expect_close(pass({"norm", "drop"}), pass({}), 1e-6);
  EXPECT_ERROR("recompute names \"nrom\", which is no submodule", pass({"nrom"}));
}

}  // namespace
}  // namespace fulmen::testing
