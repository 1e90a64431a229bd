#include <thread>

#include <ATen/CPUGeneratorImpl.h>

#include "compute/capture/random_network.h"
#include "support/support.h"

namespace fulmen::testing {
namespace {

using SaveExported = Sandbox;
using OneTensor = std::function<at::Tensor(const at::Tensor&)>;

struct TiedNet : torch::nn::Module {
  torch::nn::Linear first = register_module("first", torch::nn::Linear(3, 3));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(3));
  at::Tensor again = register_parameter("again", first->weight);
  at::Tensor frozen = register_parameter("frozen", torch::ones(3), /*requires_grad=*/false);
  at::Tensor calls = register_buffer("calls", torch::zeros({}));

  at::Tensor forward(const at::Tensor& x) { return norm(first(x)).matmul(again) * frozen.data(); }
};

std::shared_ptr<ExportedModule> saved_and_loaded(const OneTensor& function,
                                                 const SaveExportedOptions& options = {}) {
  torch::nn::Module no_weights;
  save_exported(no_weights, function, torch::randn({6, 3}), "net.pt2", options);
  return load_exported("net.pt2");
}

TEST_F(SaveExported, RandomNetworksGiveTheirOwnOutputsAtAnyBatchSize) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    RandomNetwork net(seed);
    save_exported(
        net, [&](const at::Tensor& x) { return net.forward(x); }, net.example(1 + (seed % 4)), "net.pt2");
    const auto loaded = load_exported("net.pt2");
    net.eval();
    for (const std::int64_t samples : {1, 5, 12}) {
      const at::Tensor x = net.example(samples);
      EXPECT_TRUE(loaded->forward(x).allclose(net.forward(x), 1e-5, 1e-5));
    }
  }
}

TEST_F(SaveExported, KeepsNamesAndTiesAndLeavesTheModelAsItWas) {
  TiedNet net;
  net.first->eval();
  const at::Tensor x = torch::randn({4, 3});
  const at::Tensor generator = at::globalContext().defaultGenerator(at::kCPU).get_state();
  save_exported(
      net, [&](const at::Tensor& input) { return net.forward(input) + torch::rand_like(input); }, x,
      "new/net.pt2");
  EXPECT_TRUE(generator.equal(at::globalContext().defaultGenerator(at::kCPU).get_state()));
  EXPECT_TRUE(net.is_training() && net.norm->is_training() && !net.first->is_training());
  EXPECT_EQ(net.norm->num_batches_tracked.item<int>(), 0);

  const auto loaded = load_exported("new/net.pt2");
  const StateDict weights = state_dict(*loaded);
  EXPECT_EQ(weights.keys(), state_dict(net).keys());
  EXPECT_EQ(to_value(weights.values()), to_value(state_dict(net).values()));
  EXPECT_TRUE(weights["again"].is_same(weights["first.weight"]));
  EXPECT_TRUE(weights["again"].requires_grad() && !weights["frozen"].requires_grad());
  EXPECT_FALSE(loaded->is_training());
}

TEST_F(SaveExported, KeepsDropoutThatTheFunctionHasInEvaluationToo) {
  const auto loaded =
      saved_and_loaded([](const at::Tensor& x) { return torch::dropout(x, 0.5, /*train=*/true); });
  EXPECT_NEAR(loaded->forward(torch::ones({1000, 3})).eq(0).to(at::kFloat).mean().item<double>(), 0.5, 0.1);
}

TEST_F(SaveExported, TakesListsAndBatchesInAnyDimension) {
  torch::nn::Module no_weights;
  const auto function = [](const std::vector<at::Tensor>& in) {
    return std::vector{in[0].t() * in[1].unsqueeze(1), in[2] + 1, in[1]};
  };
  const std::vector examples = {torch::ones({3, 4}), torch::ones(4), torch::ones(5)};
  EXPECT_ERROR("differ in their batch size", save_exported(no_weights, function, examples, "net.pt2"));
  save_exported(no_weights, function, examples, "net.pt2", {.batch_dimensions = {1, 0, std::nullopt}});
  const std::vector inputs = {torch::randn({3, 11}), torch::randn(11), torch::randn(5)};
  EXPECT_EQ(to_value(load_exported("net.pt2")->run(inputs)), to_value(function(inputs)));
}

TEST_F(SaveExported, TakesLibTorchsTransformer) {
  torch::nn::Transformer net(torch::nn::TransformerOptions(8, 2, 1, 1).dim_feedforward(16));
  const auto function = [&](const std::vector<at::Tensor>& in) { return net(in[0], in[1]); };
  save_exported(*net, function, {torch::randn({5, 2, 8}), torch::randn({4, 2, 8})}, "net.pt2",
                {.batch_dimensions = {1, 1}});
  net->eval();
  const std::vector inputs = {torch::randn({5, 6, 8}), torch::randn({4, 6, 8})};
  EXPECT_TRUE(load_exported("net.pt2")->run(inputs).front().allclose(function(inputs), 1e-5, 1e-5));
}

TEST_F(SaveExported, AFixedBatchSizeAllowsAnySizeAndRefusesOthers) {
  const OneTensor half = [](const at::Tensor& x) { return x.slice(0, 0, x.size(0) / 2); };
  const auto loaded = saved_and_loaded(half, {.batch_dimensions = {std::nullopt}});
  EXPECT_EQ(loaded->forward(torch::ones({6, 3})).size(0), 3);
  EXPECT_ERROR("must be 6", loaded->forward(torch::ones({8, 3})));
}

TEST_F(SaveExported, RefusesWhatAGraphCannotHoldAndNamesTheOperator) {
  std::array<float, 3> outside{};
  const std::vector<std::pair<std::string, OneTensor>> faults = {
      {"out of a tensor with aten::item", [](const at::Tensor& x) { return x * x.sum().item<float>(); }},
      {"with aten::is_nonzero", [](const at::Tensor& x) { return (x.sum() < 1e9).is_nonzero() ? x : -x; }},
      {"with aten::equal", [](const at::Tensor& x) { return x.equal(x.abs()) ? x : -x; }},
      {"memory of its input", [](const at::Tensor& x) { return *x.const_data_ptr<float>() < 1e9 ? x : -x; }},
      {"memory of the result of aten::relu",
       [](const at::Tensor& x) {
         at::Tensor y = x.relu();
         y.accessor<float, 2>()[0][0] = 1;
         return y;
       }},
      {"in aten::add that changes from call to call",
       [&](const at::Tensor& x) {
         outside[0] += 1;
         return x + torch::from_blob(outside.data(), {3});
       }},
      {"in aten::to that changes from call to call",
       [](const at::Tensor& x) {
         return x * torch::tensor(std::vector<float>(3, static_cast<float>(x.size(0))));
       }},
      {"aten::nonzero, whose sizes", [](const at::Tensor& x) { return x.nonzero(); }},
      {"aten::index, whose sizes", [](const at::Tensor& x) { return x.index({x < 1e9}); }},
      {"a number in aten::slice that is 1, 1, 2, 3",
       [](const at::Tensor& x) { return x.slice(0, 0, x.size(0) / 2); }},
      {"a number in aten::mul",
       [](const at::Tensor& x) { return x * (1.0 / static_cast<double>(x.size(0))); }},
      {"other tensors in aten::unbind", [](const at::Tensor& x) { return torch::stack(x.unbind()); }},
      {"aten::neg for one of 4", [](const at::Tensor& x) { return x.size(0) > 3 ? -x : x.abs(); }},
      {"for a batch of 1, the graph differs", [](const at::Tensor& x) { return x.size(0) == 1 ? -x : x; }},
      {"for a batch of 4099, the graph differs",
       [](const at::Tensor& x) { return x.narrow(0, 0, std::min<std::int64_t>(x.size(0), 256)); }},
      {"at most 32 samples with aten::split", [](const at::Tensor& x) { return torch::cat(x.split(32)); }},
      {"at most 9000 samples with aten::slice", [](const at::Tensor& x) { return x.slice(0, 0, 9000); }},
      {"or on another thread",
       [](const at::Tensor& x) {
         at::Tensor y;
         std::thread([&] { y = x.relu(); }).join();
         return y + 1;
       }},
      {"fails for a batch of 3", [](const at::Tensor& x) { return x.view({-1, 6}); }},
      {"aten::randn a Generator",
       [](const at::Tensor& x) {
         return x + torch::randn({3}, at::make_generator<at::CPUGeneratorImpl>(0));
       }},
  };
  for (const auto& [message, function] : faults) {
    EXPECT_ERROR(message, saved_and_loaded(function));
    EXPECT_FALSE(fs::exists("net.pt2")) << message;
  }
}

TEST_F(SaveExported, RefusesStateAndPutsItBack) {
  TiedNet net;
  const auto counting = [&](const at::Tensor& x) { return x * net.calls.add_(1); };
  EXPECT_ERROR("that no operator has made, with aten::add_",
               save_exported(net, counting, torch::ones({2, 3}), "net.pt2"));
  EXPECT_EQ(net.calls.item<int>(), 0);
  EXPECT_TRUE(net.is_training());
  EXPECT_ERROR("does not end in .pt2", save_exported(net, counting, torch::ones({2, 3}), "net.onnx"));
}

}  // namespace
}  // namespace fulmen::testing
