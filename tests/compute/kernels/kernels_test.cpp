#include <thread>

#include "compute/kernels/comparison.h"
#include "compute/kernels/recurrent.h"
#include "compute/kernels/vector_kernels.h"

// Fulmen's kernels against LibTorch's in float64.
namespace fulmen::testing {
namespace {

void check_products(Shapes& shapes) {
  const std::int64_t least = shapes.below(4) == 0 ? 64 : 0;  // With a shorter side, LibTorch may get it.
  const std::int64_t rows = least + shapes.side();
  const std::int64_t depth = least + shapes.side();
  const std::int64_t columns = least + shapes.side();
  SCOPED_TRACE(::testing::Message() << rows << " x " << depth << " x " << columns);
  const torch::Tensor a = shapes.tensor({rows, depth}).clone(at::MemoryFormat::Preserve);
  const torch::Tensor b = shapes.tensor({depth, columns});
  if (a.numel() > 0 && shapes.below(4) == 0) a[shapes.below(rows)][shapes.below(depth)] = NAN;
  const torch::Tensor start = std::array{shapes.tensor({rows, columns}), torch::randn({columns}),
                                         torch::randn({rows, 1}), torch::randn({})}
                                  .at(shapes.below(4));
  expect_as_in_float64([](const Inputs& x) { return x[0].mm(x[1]); }, {shapes.tensor({rows, depth}), b});
  expect_as_in_float64([](const Inputs& x) { return x[0].addmm(x[1], x[2]); }, {start, a, b});
  expect_as_in_float64([](const Inputs& x) { return x[0].addmm(x[1], x[2], 0.5, -2); }, {start, a, b});
  EXPECT_TRUE(is_close(torch::full_like(start, NAN).addmm(a, b, /*beta=*/0),
                       a.to(torch::kDouble).mm(b.to(torch::kDouble))));
  expect_as_in_float64([](const Inputs& x) { return torch::linear(x[0], x[1], x[2]); },
                       {a, b.t(), torch::randn({columns})});

  const std::int64_t few = std::min<std::int64_t>(rows, 70);
  const torch::Tensor many = shapes.tensor({3, few, depth});
  expect_as_in_float64([](const Inputs& x) { return torch::linear(x[0], x[1]); }, {many, b.t()});
  expect_as_in_float64([](const Inputs& x) { return x[0].bmm(x[1]); }, {many, b.expand({3, depth, columns})});
  expect_as_in_float64([](const Inputs& x) { return x[0].baddbmm(x[1], x[2]); },
                       {shapes.tensor({shapes.below(2) == 0 ? 1 : 3, few, columns}), many,
                        shapes.tensor({3, depth, columns})});
}

TEST_F(Kernels, ProductsOfAnyShapeAndStrides) {
  for (unsigned seed = 0; seed < 90; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    within_a_call({.compile = seed % 3 != 0, .tuned_kernels = seed % 9 != 1},
                  [&] { check_products(shapes); });
  }
  expect_served({"mm", "addmm", "bmm", "baddbmm"}, 15);
}

TEST_F(Kernels, SmallLinearLayersInInferenceMode) {
  for (unsigned seed = 0; seed < 150; ++seed) {
    Shapes shapes(seed);
    const torch::Tensor x = shapes.tensor({shapes.below(4), shapes.side()}).clone(at::MemoryFormat::Preserve);
    const torch::Tensor weight = shapes.tensor({shapes.side(), x.size(1)});
    const torch::Tensor bias = seed % 3 == 0 ? torch::Tensor() : torch::randn({weight.size(0)});
    if (x.numel() > 0 && seed % 5 == 0) x[0][0] = NAN;
    const auto wide = [](const torch::Tensor& tensor) {
      return tensor.defined() ? tensor.to(torch::kDouble) : tensor;
    };
    within_a_call({}, [&] {
      const c10::InferenceMode inference;
      EXPECT_TRUE(is_close(torch::linear(x, weight, bias), torch::linear(wide(x), wide(weight), wide(bias))))
          << seed;
    });
  }
  expect_served({"linear"}, 50);
}

TEST_F(Kernels, ProductsOnSixtyFourThreads) {
  at::set_num_threads(64);
  within_a_call({}, [] {
    for (const auto [rows, depth, columns] : {std::array{300, 300, 300}, {65, 20'000, 70}, {9'000, 64, 80}}) {
      const Inputs x = {torch::randn({columns}), torch::randn({rows, depth}), torch::randn({depth, columns})};
      expect_as_in_float64([](const Inputs& in) { return in[0].addmm(in[1], in[2]); }, x);
      EXPECT_TRUE(x[1].mm(x[2]).equal(x[1].mm(x[2])));
    }
  });
  expect_served({"addmm", "mm"}, 3);
}

TEST_F(Kernels, ActivationsGiveLibTorchsStrides) {
  std::vector<std::int64_t> order = {0, 1, 2, 3};
  std::vector<torch::Tensor> inputs;
  do {
    for (const auto& sizes :
         {std::array<std::int64_t, 4>{2, 5, 5, 1}, {2, 1, 1, 3}, {1, 2, 3, 4}, {2, 3, 4, 5}})
      inputs.push_back(torch::randn(sizes).permute(order));
  } while (std::ranges::next_permutation(order).found);
  const auto strides = [&] {
    std::vector<std::vector<std::int64_t>> all;
    for (const torch::Tensor& x : inputs) {
      for (const torch::Tensor& y :
           {x.relu(), x.tanh(), at::tanh_backward(x, x), at::threshold_backward(x, x, 0)})
        all.push_back(y.strides().vec());
    }
    return all;
  };
  const auto usual = strides();
  within_a_call({.compile = true}, [&] { EXPECT_EQ(strides(), usual); });
}

TEST_F(Kernels, SavedTensorsThatChangeBehindAutogradsBackAreErrors) {
  within_a_call({.compile = true}, [] {
    const torch::Tensor logits = torch::randn({4, 3}).requires_grad_();
    const torch::Tensor target = torch::zeros({4}, torch::kLong);
    const torch::Tensor loss = torch::cross_entropy_loss(logits, target);
    target.data().fill_(-1);
    EXPECT_ERROR("out of bounds", loss.backward());

    const torch::Tensor input = torch::randn({5, 4});
    const torch::Tensor sum = torch::zeros({3}).addmm(input, logits).sum();
    input.set_data(torch::randn({2, 4}));
    EXPECT_ERROR("cannot be multiplied", sum.backward());
  });
}

TEST_F(Kernels, ActivationsOverTheWholeRange) {
  const torch::Tensor sizes = torch::cat(
      {torch::logspace(-30, 30, 4001), torch::linspace(0, 10, 40001), torch::tensor({INFINITY, NAN})});
  const torch::Tensor x = torch::cat({sizes, -sizes});
  within_a_call({.compile = true}, [&] {
    EXPECT_TRUE(
        x.tanh().to(torch::kDouble).allclose(x.to(torch::kDouble).tanh(), 1e-6, 0, /*equal_nan=*/true));
    Shapes shapes(0);
    for (const torch::Tensor& input :
         {x, shapes.tensor({17, 5}), shapes.tensor({3, 33}).t(), shapes.tensor({0, 2})}) {
      expect_as_in_float64([](const Inputs& in) { return in[0].tanh(); }, {input});
      expect_as_in_float64([](const Inputs& in) { return in[0].relu(); }, {input});
    }
  });
  expect_served({"relu", "tanh", "tanh_backward", "threshold_backward"});
}

TEST_F(Kernels, GeluSiluAndHardtanh) {
  const std::vector<Formula> smooth = {[](const Inputs& x) { return torch::gelu(x[0]); },
                                       [](const Inputs& x) { return torch::gelu(x[0], "tanh"); },
                                       [](const Inputs& x) { return torch::silu(x[0]); }};
  const std::vector<Formula> clamps = {
      [](const Inputs& x) { return torch::hardtanh(x[0], -0.5, 1); },
      [](const Inputs& x) {
        torch::Tensor y = x[0] * 4;
        return torch::relu6_(y).mul_(x[0]);  // LibTorch allows a later write.
      }};
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    within_a_call({.compile = true}, [&] {
      const torch::Tensor x = shapes.tensor({shapes.side(), shapes.side()});
      for (const std::vector<Formula>& formulas : {smooth, clamps}) {
        for (const Formula& formula : formulas) {
          expect_as_in_float64(formula, {x});
          expect_as_in_float64(with_second_derivative(formula), {x});
        }
      }
    });
  }
  within_a_call({.compile = true}, [&] {
    const torch::Tensor sizes =
        torch::cat({torch::logspace(-20, 9, 999), torch::linspace(0, 12, 9999), torch::full({20}, NAN)});
    const torch::Tensor x = torch::cat({sizes, -sizes}).requires_grad_();
    for (const Formula& formula : {smooth[0], smooth[1], smooth[2], clamps[0]})
      EXPECT_TRUE(
          formula({x}).to(torch::kDouble).allclose(formula({x.to(torch::kDouble)}), 2e-6, 1e-6, true));
    for (const Formula& formula : smooth)
      expect_as_in_float64([&](const Inputs& in) { return formula(in) * 1; }, {x});
    const torch::Tensor limits = torch::tensor({-0.5F, 1.0F, 0.0F});
    expect_as_in_float64(clamps[0], {limits});
    const Formula slope = [&](const Inputs& in) {  // Its derivative is zero, and not absent.
      return torch::autograd::grad({clamps[0](in).sum()}, in, {}, true, /*create_graph=*/true)[0];
    };
    expect_as_in_float64(slope, {limits});
    const torch::Tensor sum = clamps[0]({x}).sum();
    sum.backward();
    EXPECT_ERROR("a second time", sum.backward());
  });
  expect_served({"gelu", "gelu_backward", "silu", "silu_backward", "hardtanh", "hardtanh_"}, 10);
}

TEST_F(Kernels, CrossEntropyWithIgnoredAndImpossibleClasses) {
  within_a_call({.compile = true}, [] {
    for (unsigned seed = 0; seed < 60; ++seed) {
      SCOPED_TRACE(seed);
      Shapes shapes(seed);
      const std::int64_t rows = 1 + shapes.below(70);
      const std::int64_t classes = 2 + shapes.side();
      const torch::Tensor logits = torch::randn({rows, classes}) * (seed % 2 == 0 ? 1 : 50);
      const torch::Tensor target = torch::randint(classes - 1, {rows});
      if (seed % 3 == 0) target.masked_fill_(torch::rand({rows}) < 0.5, -100);
      if (seed % 5 == 0) logits.select(1, classes - 1).fill_(-INFINITY);
      if (seed % 7 == 0) logits[0][0] = seed % 2 == 0 ? NAN : INFINITY;
      const auto reduction =
          std::array{at::Reduction::Mean, at::Reduction::Sum, at::Reduction::None}.at(shapes.below(3));
      expect_as_in_float64(
          [&](const Inputs& x) { return torch::cross_entropy_loss(x[0], target, {}, reduction); }, {logits});
    }
    EXPECT_ERROR("out of bounds",
                 torch::cross_entropy_loss(torch::ones({1, 2}), torch::full({1}, 2, torch::kLong)));
  });
  expect_served({"cross_entropy_loss"}, 20);
}

TEST_F(Kernels, SecondDerivativesGoThroughFusedOperators) {
  const torch::Tensor target = torch::randint(5, {9});
  const Formula penalty = [&](const Inputs& x) {
    const torch::Tensor hidden = torch::linear(x[0], x[1], x[2]).tanh().flatten(0, 1);
    const torch::Tensor loss = torch::cross_entropy_loss(x[2].addmm(hidden, x[3].t()), target);
    return loss +
           torch::autograd::grad({loss}, {x[0]}, {}, true, /*create_graph=*/true)[0].square().sum() * 100;
  };
  within_a_call({.compile = true}, [&] {
    expect_as_in_float64(
        penalty, {torch::randn({3, 3, 4}), torch::randn({5, 4}), torch::randn({5}), torch::randn({5, 5})});
  });
  expect_served({"addmm", "cross_entropy_loss", "tanh"});
}

TEST_F(Kernels, LayerNorm) {
  for (unsigned seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const std::int64_t width = 3 + shapes.side();
    Inputs x = {shapes.tensor({1 + shapes.below(2), shapes.side(), width}), torch::randn({width}),
                torch::randn({width})};
    x[0] = x[0] + torch::randn({width});  // A row of equal values would blow the rounding up.
    if (seed % 5 == 0 && x[0].numel() > 0) x[0][0][0][1] = NAN;
    x.resize(1 + shapes.below(3));
    const Formula norm = [&](const Inputs& in) {
      return torch::layer_norm(in[0], {width}, at_or_none(in, 1), at_or_none(in, 2));
    };
    within_a_call({.compile = true}, [&] {
      expect_as_in_float64(norm, x);
      expect_as_in_float64(with_second_derivative(norm), x, 1e-4);
    });
  }
  expect_served({"native_layer_norm", "native_layer_norm_backward"}, 30);
}

TEST_F(Kernels, Attention) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const std::int64_t samples = 1 + shapes.below(3);
    const std::int64_t heads = 1 + shapes.below(3);
    const std::int64_t group = 1 + shapes.below(2);
    const std::int64_t queries = shapes.side() % 250;
    const std::int64_t keys = 1 + (shapes.side() % 250);
    const std::int64_t width = 1 + shapes.below(40);
    const auto tensor = [&](std::int64_t count, std::int64_t length) {
      return shapes.below(2) == 0
                 ? torch::randn({samples, count, length, width})
                 : torch::randn({samples, length, 2 * count, width}).narrow(2, 0, count).transpose(1, 2);
    };
    const Inputs x = {tensor(heads * group, queries), tensor(heads, keys), tensor(heads, keys)};
    const bool is_causal = seed % 3 == 0;
    std::optional<torch::Tensor> mask;
    if (seed % 3 == 1)
      mask =
          torch::rand(seed % 2 == 0 ? std::vector{queries, keys} : std::vector{samples, 1L, 1L, keys}) < 0.7;
    if (mask && mask->numel() > 0) (*mask)[0].fill_(false);
    if (seed % 9 == 2 && queries > 0) x[0][0][0][0][0] = NAN;
    const std::optional<double> scale = seed % 5 == 0 ? std::optional(0.3) : std::nullopt;
    const auto attend = [&](const Inputs& in) {
      // LibTorch's own kernel can lose a NaN, which the plain formula keeps.
      const bool is_exact = in[0].scalar_type() == at::kDouble;
      at::globalContext().setSDPUseFlash(!is_exact);
      torch::Tensor result =
          torch::scaled_dot_product_attention(in[0], in[1], in[2], mask, 0, is_causal, scale, group > 1);
      at::globalContext().setSDPUseFlash(true);
      return result;
    };
    const Formula in_steps = [&](const Inputs& in) {
      const torch::Tensor scores = in[0].matmul(in[1].repeat_interleave(group, 1).mT());
      return at::_safe_softmax(mask ? scores.masked_fill(~*mask, -INFINITY) : scores, -1);
    };
    const std::vector<std::int64_t> strides = attend(x).strides().vec();
    within_a_call({.compile = true}, [&] {
      EXPECT_EQ(attend(x).strides().vec(), strides);
      expect_as_in_float64(attend, x);
      expect_as_in_float64(in_steps, {x[0], x[1]});
      expect_as_in_float64(with_second_derivative(in_steps), {x[0], x[1]}, 1e-4);
    });
  }
  expect_served({"_scaled_dot_product_flash_attention_for_cpu",
                 "_scaled_dot_product_flash_attention_for_cpu_backward", "_safe_softmax"},
                30);
}

TEST_F(Kernels, DropoutDrawsLibTorchsMasks) {
  const auto draw = [] {
    Shapes shapes(0);
    Inputs all;
    for (int turn = 0; turn < 200; ++turn) {
      const double rate = std::array{0.0, 0.1, 0.5, 0.999, 1.0}.at(shapes.below(5));
      all.push_back(torch::rand({shapes.below(4)}));  // It leaves the generator at an odd word.
      all.push_back(torch::dropout(shapes.tensor({shapes.below(40), shapes.side()}), rate, /*train=*/true));
      all.push_back(torch::empty({312 * (1 + shapes.below(2))}).bernoulli_(rate));
    }
    all.push_back(at::detail::getDefaultCPUGenerator().get_state());
    return all;
  };
  const Inputs usual = draw();
  within_a_call({.compile = true}, [&] {
    EXPECT_TRUE(std::ranges::equal(draw(), usual, [](const auto& a, const auto& b) { return a.equal(b); }));
  });
  // The builds that leave this to MKL take one word of the generator for a whole mask.
  const auto after_a_mask = [](std::int64_t size) {
    torch::manual_seed(0);
    torch::empty({size}).bernoulli_(0.5);
    return torch::rand({4});
  };
  if (!after_a_mask(500).equal(after_a_mask(600))) expect_served({"bernoulli_"}, 200);
}

TEST_F(Kernels, RowsAreTakenAndAddedByTheirNumbers) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Shapes shapes(seed);
    at::set_num_threads(threads_for(seed));
    const torch::Tensor table = shapes.tensor({1 + shapes.side(), shapes.side()});
    const torch::Tensor rows = torch::randint(table.size(0), {shapes.side()});
    const torch::Tensor terms = shapes.tensor({rows.size(0), table.size(1)});
    if (seed % 4 == 0 && terms.numel() > 0) terms[0][0] = NAN;
    const Formula round_trip = [&](const Inputs& x) {
      const torch::Tensor messages = x[0].index({rows - (seed % 7 == 0 ? table.size(0) : 0)}) * x[1];
      return x[0]
          .index_add(0, rows, x[1], seed % 9 == 0 ? 2 : 1)
          .index_add_(0, rows, messages)
          .index_select(0, rows);
    };
    within_a_call({.compile = true}, [&] {
      expect_as_in_float64(round_trip, {table, terms});
      expect_as_in_float64(with_second_derivative(round_trip), {table, terms});
    });
  }
  within_a_call({.compile = true}, [] {
    const torch::Tensor table = torch::ones({3, 4});
    EXPECT_ERROR("out of", table.index_select(0, torch::tensor({3})));
    EXPECT_ERROR("out of", table.index_add(0, torch::tensor({0, 1, -1}), table));
  });
  expect_served({"index", "index_add", "index_add_", "index_select", "_index_put_impl_"}, 20);
}

TEST_F(Kernels, HaveTheInstructionsThatLibTorchIsAllowed) {
  ASSERT_NE(detail::best_vector_kernels(), nullptr) << "the kernels need AVX2";
  const char* const cap = std::getenv("ATEN_CPU_CAPABILITY");
  const bool is_wide = (cap == nullptr || cap != std::string("avx2")) && at::get_cpu_capability() == "AVX512";
  EXPECT_EQ(detail::vectorized().lanes, is_wide ? 16 : 8);
}

TEST_F(Kernels, AreLiveWithinACallAndOnlyThere) {
  const torch::Tensor x = torch::ones({64, 64});
  const auto use = [&] { x.mm(x).relu(); };
  use();
  within_a_call({.tuned_kernels = false}, use);
  EXPECT_EQ(served("mm") + served("relu"), 0);
  within_a_call({.compile = true}, use);
  use();
  EXPECT_EQ(served("mm"), 1);
  EXPECT_EQ(served("relu"), 1);
}

TEST_F(Kernels, RecurrentLayersOneByOneGiveLibTorchsResultWithItsDropout) {
  const torch::Tensor x = torch::randn({5, 2, 3}, torch::kDouble);
  const torch::Tensor state = torch::randn({6, 2, 4}, torch::kDouble);
  const auto expect_alike = [&](auto module, const auto& states, const auto& call) {
    module.to(torch::kDouble);
    const Inputs weights = module.parameters();
    torch::manual_seed(1);
    const auto whole = call(x, states, weights, 3, 0.5);
    torch::manual_seed(1);
    const auto parts = detail::run_by_layers(x, states, {weights, 3, 0.5},
                                             [&](const auto&... given) { return call(given..., 1, 0); });
    const auto listed = [](const auto& tuple) {
      return std::apply([](const auto&... all) { return Inputs{all...}; }, tuple);
    };
    EXPECT_TRUE(std::ranges::equal(listed(whole), listed(parts),
                                   [](const auto& a, const auto& b) { return a.equal(b); }));
  };
  expect_alike(torch::nn::GRUImpl(torch::nn::GRUOptions(3, 4).num_layers(3).bidirectional(true)), state,
               [](const auto& input, const auto& own, at::TensorList weights, int count, double dropout) {
                 return torch::gru(input, own, weights, true, count, dropout, true, true, false);
               });
  expect_alike(torch::nn::LSTMImpl(torch::nn::LSTMOptions(3, 4).num_layers(3).bidirectional(true)),
               Inputs{state, -state},
               [](const auto& input, const auto& own, at::TensorList weights, int count, double dropout) {
                 return torch::lstm(input, own, weights, true, count, dropout, true, true, false);
               });
}

TEST_F(Kernels, OtherThreadsAndTheProgramKeepLibTorchs) {
  torch::nn::Linear layer(4, 4);
  const auto node = [&] { return layer(torch::ones({2, 4})).grad_fn()->name(); };
  const std::string usual = node();
  Adder model;
  Trainer trainer(quiet({.compile = true, .max_steps = 2}));
  std::string inside;
  std::string beside;
  trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context&) {
    inside = node();
    std::jthread([&] { beside = node(); }).join();
  }});
  auto stepper = trainer.stepper(model);
  stepper.step(torch::ones({1}));
  EXPECT_NE(inside, usual);
  EXPECT_EQ(beside, usual);
  EXPECT_EQ(node(), usual);
}

}  // namespace
}  // namespace fulmen::testing
