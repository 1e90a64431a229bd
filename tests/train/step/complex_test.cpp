// PyTorch steps a complex weight as a pair of real ones. So LibTorch's optimizers on such pairs give the
// right values.
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Complex = Sandbox;

torch::Tensor first_pairs() {
  return torch::arange(10.0).sin().view({5, 2});
}

/// It pulls the weights towards x (1 + 2i).
torch::Tensor distance_from_target(const torch::Tensor& w, const torch::Tensor& x) {
  const torch::Tensor target = x.unsqueeze(1) * c10::complex<double>(1, 2);
  return (w.conj() * w).mean().abs() / 10 + (w - target).abs().square().mean();
}

bool says(const std::string& text, const char* part) {
  return text.find(part) != std::string::npos;
}

struct Spectral : Model<torch::Tensor> {
  explicit Spectral(std::string kind) : optimizer(std::move(kind)) {}

  torch::Tensor training_step(const torch::Tensor& x, Context& ctx) override {
    torch::Tensor loss = distance_from_target(weight, x);
    if (automatic_optimization) return loss;
    ctx.optimizers()[0].zero_grad();
    ctx.backward(loss);
    steps_directly ? void(ctx.optimizers()[0].step()) : ctx.step(ctx.optimizers()[0]);
    return {};
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override {
    return optimizer_named(optimizer, parameters(), 0.05);
  }
  torch::Tensor pairs() const { return torch::view_as_real(weight.detach()).to(torch::kFloat); }

  torch::Tensor weight = register_parameter("weight", torch::view_as_complex(first_pairs()).clone());
  std::string optimizer;
  bool steps_directly = false;
};

const std::vector<double>& pulls() {
  static const std::vector<double> all = {1, 2, 0.5, -1, 3, 1, 1, 0, 2, 2, -2, 1};
  return all;
}

/// The pairs after each step, for batches of 2. A positive `clip_value` limits each value, and a negative one
/// the norm.
std::vector<torch::Tensor> plain_steps(const std::string& kind, double clip_value = 0) {
  const torch::Tensor pairs = first_pairs().requires_grad_();
  const auto optimizer = optimizer_named(kind, {pairs}, 0.05);
  std::vector<torch::Tensor> steps;
  for (const torch::Tensor& x : torch::tensor(pulls()).split(2)) {
    optimizer->step([&] {
      optimizer->zero_grad();
      torch::Tensor loss = distance_from_target(torch::view_as_complex(pairs), x);
      loss.backward();
      if (clip_value > 0) torch::nn::utils::clip_grad_value_(pairs, clip_value);
      if (clip_value < 0) torch::nn::utils::clip_grad_norm_(pairs, -clip_value);
      return loss;
    });
    steps.push_back(pairs.detach().clone());
  }
  return steps;
}

TEST_F(Complex, EachOptimizerStepsBothPartsInEverySplitAndPrecision) {
  for (const std::string kind : optimizer_names) {
    std::vector<TrainerOptions> ways = {
        {}, {.compile = true}, {.precision = Precision::fp64}, {.devices = 2}};
    if (kind != "LBFGS") ways.push_back({.devices = 2, .shard = Shard::optimizer});
    for (std::size_t way = 0; TrainerOptions options : ways) {
      options.max_epochs = 1;
      Spectral model(kind);
      Trainer(quiet(options)).fit(model, numbers(pulls(), {.batch_size = way < 3 ? 2 : 1}));
      EXPECT_TRUE(model.pairs().allclose(plain_steps(kind).back(), 1e-3, 1e-4)) << kind << way;
      EXPECT_EQ(model.weight.scalar_type(), way == 2 ? torch::kComplexDouble : torch::kComplexFloat);
      ++way;
    }
  }
}

TEST_F(Complex, AResumeIsExact) {
  for (const std::string kind : optimizer_names) {
    Spectral whole(kind);
    Trainer(quiet({.max_steps = 6})).fit(whole, numbers(pulls(), {.batch_size = 2}));
    Spectral parts(kind);
    Trainer first(quiet({.max_steps = 3}));
    first.fit(parts, numbers(pulls(), {.batch_size = 2}));
    first.save_checkpoint("half.ckpt");
    Spectral resumed(kind);
    Trainer(quiet({.max_steps = 6}))
        .fit(resumed, numbers(pulls(), {.batch_size = 2}), {.ckpt_path = "half.ckpt"});
    EXPECT_TRUE(resumed.pairs().equal(whole.pairs())) << kind;
  }
}

TEST_F(Complex, ClippingAveragingAndPruningTakeBothParts) {
  for (const ClipAlgorithm algorithm : {ClipAlgorithm::norm, ClipAlgorithm::value}) {
    Spectral model("SGD");
    Trainer(quiet({.devices = 2,
                   .gradient_clip_algorithm = algorithm,
                   .gradient_clip_val = 0.3,
                   .max_epochs = 1,
                   .shard = Shard::optimizer}))
        .fit(model, numbers(pulls()));
    EXPECT_TRUE(model.pairs().allclose(
        plain_steps("SGD", algorithm == ClipAlgorithm::value ? 0.3 : -0.3).back(), 1e-4, 1e-5));
  }
  Spectral averaged("Adam");
  Trainer averaging(quiet({.max_epochs = 1}));
  averaging.add<WeightAveraging>();
  averaging.fit(averaged, numbers(pulls(), {.batch_size = 2}));
  EXPECT_TRUE(averaged.pairs().allclose(torch::stack(plain_steps("Adam")).mean(0), 1e-4, 1e-5));

  Spectral pruned("Adam");
  Trainer pruning(quiet({.max_epochs = 1}));
  pruning.add<ModelPruning>({.amount = 0.4, .use_lottery_ticket_hypothesis = false});
  pruning.fit(pruned, numbers(pulls(), {.batch_size = 2}));
  const torch::Tensor expected = plain_steps("Adam").back();
  expected.index_fill_(0, expected.norm(2, 1).argsort().slice(0, 0, 2), 0);
  EXPECT_TRUE(pruned.pairs().allclose(expected, 1e-4, 1e-5));
}

TEST_F(Complex, ManualOptimizationIsRightOrRefused) {
  Spectral model("Adam");
  model.automatic_optimization = false;
  Trainer(quiet({.max_epochs = 1})).fit(model, numbers(pulls(), {.batch_size = 2}));
  EXPECT_TRUE(model.pairs().allclose(plain_steps("Adam").back(), 1e-4, 1e-5));
  model.steps_directly = true;
  model.optimizer = "Adagrad";
  EXPECT_ERROR("LibTorch's Adagrad steps those wrongly; call ctx.step",
               Trainer(quiet({.max_epochs = 1})).fit(model, ones()));
}

TEST_F(Complex, RanksAddThemUpAndNothingDropsAPart) {
  const torch::Tensor z = torch::view_as_complex(first_pairs());
  Adder model;
  model.step = [&](const torch::Tensor& x, Context& ctx) {
    require(ctx.all_reduce(z.conj() * (ctx.rank() + 1)).allclose(3 * z.conj()), "the sum");
    require(says(error_of([&] { ctx.all_reduce(z, Reduce::max); }), "no order"), "the maximum");
    require(says(error_of([&] { ctx.log("z", z[0]); }), "\"z\" is complex"), "the log");
    return model.loss(x);
  };
  Trainer(quiet({.devices = 2, .max_steps = 1})).fit(model, ones());
  EXPECT_EQ(model.value(), 1);
}

}  // namespace
}  // namespace fulmen::testing
