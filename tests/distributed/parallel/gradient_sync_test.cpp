#include <cstdlib>

#include <c10/util/ScopeExit.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

// What passes between ranks in a training step, and how.
namespace fulmen::testing {
namespace {

using GradientSync = Sandbox;

/// Buckets fill from the last parameter on. The first closes at 1 MiB and the others at 25 MiB.
constexpr std::int64_t first_bucket_floats = 1 << 18;
constexpr std::int64_t bucket_floats = 25 << 18;

/// Parameters that start at 0. Each step adds the mean of its x, times a slope that varies from element to
/// element. With small whole numbers for x, no dtype has to round.
struct Slopes : Model<torch::Tensor> {
  std::vector<torch::Tensor> slopes;
  std::function<bool(std::size_t index, int rank)> uses = [](std::size_t, int) { return true; };

  explicit Slopes(const std::vector<torch::Tensor>& zeros) {
    for (const torch::Tensor& zero : zeros) {
      const torch::Tensor cycle = torch::arange(1, 8, zero.options()) + std::ssize(slopes);
      slopes.push_back(cycle.repeat({(zero.numel() / 7) + 1}).slice(0, 0, zero.numel()).view(zero.sizes()));
      register_parameter(detail::concat("p", slopes.size() - 1), zero);
    }
  }

  torch::Tensor training_step(const torch::Tensor& x, Context& ctx) override {
    torch::Tensor total = torch::zeros({});
    for (std::size_t turn = 0; turn < slopes.size(); ++turn) {
      // Odd ranks get their gradients in the opposite order.
      const std::size_t i = ctx.rank() % 2 == 0 ? turn : slopes.size() - 1 - turn;
      if (uses(i, ctx.rank())) total = total + parameters()[i].flatten().dot(slopes[i].flatten());
    }
    return -total * x.mean();
  }

  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 1); }

  /// Fits, and requires on every rank that each parameter has become its slope times its entry of `sums`.
  void expect_sums(TrainerOptions options, const std::vector<double>& x, const std::vector<double>& sums) {
    options.max_epochs = 1;
    Trainer trainer(quiet(options));
    trainer.add<LambdaCallback>({.on_train_end = [&](Context&) {
      for (std::size_t i = 0; i < slopes.size(); ++i) {
        require(parameters()[i].equal(slopes[i] * sums.at(i)),
                detail::concat('p', i, " is ", sums.at(i), " times its slope"));
      }
    }});
    EXPECT_EQ(trainer.fit(*this, numbers(x)).current_epoch, 1);
  }
};

TEST_F(GradientSync, AveragesASecondAndAThirdBucket) {
  Slopes model({torch::zeros({5}), torch::zeros({3, 4}).t(), torch::zeros({bucket_floats}), torch::zeros({9}),
                torch::zeros({first_bucket_floats}), torch::zeros({2})});
  model.expect_sums({.devices = 2}, {1, 3, 2, 8}, std::vector(6, 7.0));
}

TEST_F(GradientSync, AveragesParametersOfMixedDtypes) {
  for (const int accumulate : {1, 2}) {
    Slopes model({torch::zeros({3}, torch::kDouble), torch::zeros({5}), torch::zeros({3}, torch::kBFloat16),
                  torch::zeros({7}, torch::kHalf), torch::zeros({2}, torch::kDouble), torch::zeros({4})});
    model.slopes[0] += 0x1p-40;  // A float would lose it.
    model.expect_sums({.accumulate_grad_batches = accumulate, .devices = 2}, {1, 3, 2, 6},
                      std::vector(6, 6.0 / accumulate));
  }
}

TEST_F(GradientSync, FindsAnUnusedParameterInALaterBucket) {
  Slopes model({torch::zeros({2}, torch::kDouble), torch::zeros({3}), torch::zeros({4}), torch::zeros({5}),
                torch::zeros({first_bucket_floats})});
  model.uses = [](std::size_t index, int rank) { return index != 2 || rank == 0; };
  EXPECT_ERROR("the parameter \"p2\" got no gradient on rank 1",
               Trainer(quiet({.devices = 2, .max_epochs = 1})).fit(model, ones()));
  model.uses = [](std::size_t index, int rank) { return index != 1 && (index != 2 || rank == 0); };
  model.expect_sums({.devices = 2, .find_unused_parameters = true}, {1, 3, 2, 8}, {7, 0, 1.5, 7, 7});
}

TEST_F(GradientSync, FiveAndSevenRanksEqualOneProcess) {
  const auto fit = [](Net& model, int ranks) {
    seed_everything(0);
    // Shared memory adds a large bucket up in parts, one on each rank.
    model.between = [wide =
                         model.register_parameter("wide", torch::zeros({1283, 8}))](const torch::Tensor& x) {
      return x + x.matmul(wide.t()).sin().matmul(wide.cos()) / 1283;
    };
    // The last batch has 3 samples, which leaves most ranks without any.
    const auto data = loader_of(73, {.batch_size = 35 / ranks, .shuffle = true});
    return Trainer(quiet({.devices = ranks, .max_epochs = 1})).fit(model, data, data).metrics.at("val_loss");
  };
  Net alone;
  const double expected = fit(alone, 1);
  EXPECT_GT(distance(*alone.fc1, *Net().fc1), 0.01);
  for (const int ranks : {5, 7}) {
    Net model;
    EXPECT_NEAR(fit(model, ranks), expected, 1e-5) << ranks;
    EXPECT_LT(distance(model, alone), 1e-6) << ranks;
  }
}

/// The weight after one manual step on the samples 1 and 3, for which `backward` makes the gradient.
double after_manual_step(int ranks,
                         const std::function<void(Adder&, const torch::Tensor&, Context&)>& backward) {
  Adder model;
  model.automatic_optimization = false;
  model.step = [&](const torch::Tensor& x, Context& ctx) {
    backward(model, x, ctx);
    ctx.step(ctx.optimizers()[0]);
    return torch::Tensor();
  };
  Trainer(quiet({.devices = ranks, .max_epochs = 1})).fit(model, numbers({1, 3}, {.batch_size = 2 / ranks}));
  return model.value();
}

TEST_F(GradientSync, ARetainedGraphServesASecondBackwardPass) {
  const auto twice = [](int ranks, const BackwardOptions& first) {
    return after_manual_step(ranks, [&](Adder& model, const torch::Tensor& x, Context& ctx) {
      const torch::Tensor loss = model.loss(x);
      ctx.backward(loss, first);
      ctx.backward(loss);
    });
  };
  for (const int ranks : {1, 2}) {
    EXPECT_EQ(twice(ranks, {.retain_graph = true}), 4) << ranks;
    EXPECT_EQ(twice(ranks, {.retain_graph = true, .sync = false}), 4) << ranks;
    EXPECT_ERROR("backward through the graph a second time", twice(ranks, {}));
  }
}

TEST_F(GradientSync, PassesWithoutSyncStayOnTheirRankUntilOneWithIt) {
  const auto passes = [](Adder& model, const torch::Tensor& x, Context& ctx) {
    for (int pass = 1; pass <= ctx.rank() + 1; ++pass) {
      ctx.backward(model.loss(x), {.sync = false});
      require(model.w.grad().item<double>() == -pass * x.item<double>(), "the gradient is this rank's own");
    }
    ctx.backward(model.loss(x));
    require_agreement(ctx, model.w.grad());
  };
  EXPECT_EQ(after_manual_step(2, passes), ((2 * 1) + (3 * 3)) / 2.0);
}

TEST_F(GradientSync, AStepAfterAPassWithoutSyncIsRefused) {
  const auto ends_without_sync = [](Adder& model, const torch::Tensor& x, Context& ctx) {
    ctx.backward(model.loss(x));
    ctx.backward(model.loss(x), {.sync = false});
  };
  EXPECT_ERROR("ctx.step would use gradients that differ between ranks",
               after_manual_step(2, ends_without_sync));
  EXPECT_EQ(after_manual_step(1, ends_without_sync), 4);
}

TEST_F(GradientSync, BuffersFollowRankZeroAfterEachStepUnlessThatIsOff) {
  using Sums = std::vector<std::vector<double>>;
  for (const bool broadcast : {true, false}) {
    Adder model;
    const torch::Tensor sum = model.register_buffer("sum", torch::zeros({}));
    std::vector<double> own;
    model.step = [&](const torch::Tensor& x, Context&) {
      own.push_back(sum.add_(x.sum()).item<double>());
      return model.loss(x);
    };
    Sums all;
    model.register_state("all", all);
    Trainer trainer(
        quiet({.accumulate_grad_batches = 2, .broadcast_buffers = broadcast, .devices = 2, .max_epochs = 1}));
    trainer.add<LambdaCallback>({.on_train_end = [&](Context& ctx) {
      own.push_back(sum.item<double>());
      all = ctx.all_gather(own);
    }});
    trainer.fit(model, numbers({1, 10, 2, 20, 3, 30, 4, 40}));
    EXPECT_EQ(all, broadcast ? Sums({{1, 3, 6, 10, 10}, {10, 30, 33, 73, 10}})
                             : Sums({{1, 3, 6, 10, 10}, {10, 30, 60, 100, 100}}));
    EXPECT_EQ(sum.item<double>(), 10);
  }
}

bool has_a_gloo_thread() {
  return std::ranges::any_of(files_in("/proc/self/task"), [](const std::string& id) {
    return static_cast<bool>(contains(read_text("/proc/self/task/" + id + "/comm"), "gloo"));
  });
}

/// Fits two ranks with FULMEN_TRANSPORT set to `transport`, or unset, and says what each rank had in use.
std::vector<std::string> transports_in_use(const char* transport) {
  const auto choose = [](const char* value) {
    value == nullptr ? unsetenv("FULMEN_TRANSPORT") : setenv("FULMEN_TRANSPORT", value, 1);
  };
  const char* outer = std::getenv("FULMEN_TRANSPORT");
  const auto restore = c10::make_scope_exit([&, before = std::string(outer == nullptr ? "" : outer)] {
    choose(before.empty() ? nullptr : before.c_str());
  });
  choose(transport);

  Adder model;
  std::vector<std::string> in_use;
  model.register_state("in_use", in_use);
  Trainer trainer(quiet({.devices = 2, .max_epochs = 1}));
  trainer.add<LambdaCallback>({.on_train_end = [&](Context& ctx) {
    const bool mapped = contains(read_text("/proc/self/maps"), "/memfd:fulmen");
    in_use = ctx.all_gather(detail::concat(mapped ? "memory" : "", has_a_gloo_thread() ? "gloo" : ""));
  }});
  trainer.fit(model, numbers({1, 3}));
  EXPECT_EQ(model.value(), 2);
  return in_use;
}

TEST_F(GradientSync, UsesSharedMemoryAloneByDefault) {
  EXPECT_EQ(transports_in_use(nullptr), std::vector<std::string>(2, "memory"));
}

TEST_F(GradientSync, UsesGlooAloneWhenAsked) {
  EXPECT_EQ(transports_in_use("gloo"), std::vector<std::string>(2, "gloo"));
}

}  // namespace
}  // namespace fulmen::testing
