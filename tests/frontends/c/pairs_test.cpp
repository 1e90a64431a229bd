// `forward` and `backward`, and models that take their sizes from the first step, in seeded combinations with
// the Trainer's other features. tests/solvers/test_calls.py compares them with PyTorch.
#include <random>

#include <fulmen/checkpoint/weights.h>

#include "frontends/c/calls.h"
#include "frontends/c/ranks.h"

namespace fulmen::testing {
namespace {

using Pairs = Sandbox;

constexpr std::int64_t pair_samples = 9;
constexpr std::int64_t pair_rounds = 8;

struct DrawnSolver {
  explicit DrawnSolver(std::uint32_t seed, bool may_drop) : dice(seed) {
    const auto maybe = [&](const char* line) { config += dice() % 2 == 0 ? line : ""; };
    const bool is_mlp = dice() % 2 == 0;
    config = is_mlp ? quiet_config() + "model: {mlp: [6], activation: tanh, loss: mse}\n" : block_config();
    if (!is_mlp && !may_drop) config += "model.stay_in_eval: true\n";
    if (!is_mlp) maybe("model.recompute: ['*']\n");
    maybe("model.standardize: true\n");
    maybe("trainer.compile: true\n");
    maybe("trainer.accumulate_grad_batches: 2\n");
    maybe("trainer.gradient_clip_val: 0.05\n");
    maybe("trainer.shard: optimizer\n");
    maybe("callbacks.EMAWeightAveraging.decay: 0.5\n");
    config += dice() % 2 == 0 ? "optimizer: {name: SGD, lr: 0.1, momentum: 0.9}\n"
                              : "optimizer: {name: AdamW, lr: 0.01}\n";
    config += may_drop ? "" : "trainer.precision: fp64\n";
    ranks = 2 + static_cast<int>(dice() % 2);
    for (std::int64_t round = 0; round < pair_rounds; ++round) {
      std::vector<std::int64_t>& own = cuts.emplace_back(static_cast<std::size_t>(ranks - 1));
      for (std::int64_t& cut : own) cut = static_cast<std::int64_t>(dice() % (pair_samples + 1));
      std::ranges::sort(own);
    }
  }

  /// On the mean squared error of all ranks, from the round that the run has reached.
  void train(const fulmen_communicator& job, const std::string& name, bool by_pairs,
             std::int64_t until = pair_rounds) const {
    const Handle handle = create(
        config + "ckpt_path: last\ncallbacks.ModelCheckpoint: {every_n_train_steps: 1, background: false}\n" +
            "trainer.run_name: " + name,
        nullptr, &job);
    const torch::Tensor next = torch::zeros({}, torch::kLong);
    must(fulmen_register_state(handle.get(), "next", described({next}).data()));
    for (auto round = next.item<std::int64_t>(); round < until; ++round) {
      const auto own = [&](std::int64_t columns) {
        const torch::Tensor all = (waves(pair_samples, columns, round).to(torch::kDouble) * 3) + 5;
        return job.size == 1 ? all : all.tensor_split(cuts[round]).at(job.rank);
      };
      const torch::Tensor y = torch::zeros_like(own(8));
      if (by_pairs) must(forward(handle, {own(4)}, {y}));
      if (by_pairs && round % 3 == 1) must(predict(handle, {waves(2, 4)}, {torch::zeros({2, 8})}));
      next.add_(1);
      must(by_pairs ? backward(handle, {2 * (y - own(8)) / (8 * pair_samples)})
                    : step(handle, {own(4)}, {own(8)}));
    }
    if (until == pair_rounds) must(fulmen_save(handle.get(), (name + ".ckpt").c_str()));
  }

  void run(int size, const std::string& name, bool by_pairs, std::int64_t until = pair_rounds) const {
    const auto body = [&](const fulmen_communicator& job) {
      train(job, name, by_pairs, until);
      return "done";
    };
    EXPECT_EQ(on_ranks(size, body), std::vector<std::string>(size, "done"));
  }

  std::mt19937 dice;
  std::string config;
  int ranks = 0;
  /// For each round, where the ranks' samples part.
  std::vector<std::vector<std::int64_t>> cuts;
};

void expect_near_weights(const std::string& one, const std::string& other) {
  const StateDict theirs = read_state_dict(other + ".ckpt");
  for (const auto& own : read_state_dict(one + ".ckpt"))
    EXPECT_TRUE(own->allclose(theirs[own.key()], 0, 1e-8)) << own.key() << " of " << one << " and " << other;
}

TEST_F(Pairs, RanksEqualOneProcessAndAPairEqualsAStep) {
  for (std::uint32_t seed = 0; seed < 8; ++seed) {
    const DrawnSolver solver(seed, /*may_drop=*/false);
    SCOPED_TRACE(solver.config);
    fs::remove_all("runs");
    for (const bool by_pairs : {true, false}) {
      const std::string kind = by_pairs ? "pairs" : "steps";
      solver.run(1, kind, by_pairs);
      solver.run(solver.ranks, kind + "_on_ranks", by_pairs);
      expect_near_weights(kind, kind + "_on_ranks");
    }
    // Only a step has targets to standardize.
    if (solver.config.find("standardize") == std::string::npos) expect_near_weights("pairs", "steps");
  }
}

TEST_F(Pairs, ARunThatEndsBetweenTwoResumesToTheSameBits) {
  for (std::uint32_t seed = 0; seed < 8; ++seed) {
    DrawnSolver solver(seed, /*may_drop=*/true);
    SCOPED_TRACE(solver.config);
    fs::remove_all("runs");
    const int ranks = 1 + (static_cast<int>(solver.dice() % 2) * (solver.ranks - 1));
    const bool by_pairs = seed % 4 != 0;
    solver.run(ranks, "whole", by_pairs);
    solver.run(ranks, "broken", by_pairs, static_cast<std::int64_t>(solver.dice() % pair_rounds));
    solver.run(ranks, "broken", by_pairs);
    EXPECT_EQ(read_checkpoint("broken.ckpt").at("state_dict"),
              read_checkpoint("whole.ckpt").at("state_dict"));
  }
}

TEST_F(Pairs, AMistakeIsRefusedAndChangesNothing) {
  const Handle plain = create(block_config());
  const Handle handle = create(block_config());
  const torch::Tensor x = waves(5, 4);
  const torch::Tensor y = torch::zeros({5, 8});
  const auto refused = [](int status, const std::string& part) {
    EXPECT_EQ(status, FULMEN_REFUSED) << part;
    EXPECT_TRUE(contains(fulmen_last_error(), part));
  };
  for (int round = 0; round < 2; ++round) {
    refused(backward(handle, {y}), "no forward has come");
    refused(forward(handle, {waves(5, 3)}, {y}), ", 3]");
    refused(forward(handle, {x}, {waves(5, 7)}), "give it that shape");
    refused(forward(handle, {x.log()}, {y}), "has a NaN");
    must(forward(handle, {x * 2}, {y}));
    const torch::Tensor given = x.clone();
    must(forward(handle, {given}, {y}));
    given.zero_();
    refused(backward(handle, {waves(4, 8)}), "give it that shape");
    refused(backward(handle, {y / 0}), "this step is refused");
    must(backward(handle, {y}));
    must(forward(plain, {x}, {y}));
    must(backward(plain, {y}));
  }
  EXPECT_EQ(weights_of(handle), weights_of(plain));
  refused(forward(create(block_config() + "replay.capacity: 9"), {x}, {y}), "has replay");
  refused(forward(create(block_config() + "optimizer.name: LBFGS"), {x}, {y}), "several times");
}

TEST_F(Pairs, AnMlpWaitsForItsFirstStep) {
  const std::string config =
      quiet_config() + "model: {mlp: [6], loss: mse, standardize: true}\nckpt_path: last\n";
  const Handle handle = create(config);
  const torch::Tensor x = waves(5, 4);
  const torch::Tensor then = torch::zeros({5, 8});
  double loss = 0;
  must(fulmen_log(handle.get(), "early", 3));
  must(validate(handle, {x * 100}, {then}, &loss));
  EXPECT_TRUE(std::isnan(loss));
  EXPECT_TRUE(
      contains(outcome(predict(handle, {x}, {then})), "1 predict: model.mlp and model.standardize take"));
  EXPECT_EQ(fulmen_save(handle.get(), "early.ckpt"), FULMEN_REFUSED);
  EXPECT_TRUE(contains(outcome(step(handle, {}, {})), "1 step: no rank has a sample"));
  EXPECT_TRUE(contains(outcome(step(handle, {waves(5, 3) / 0}, {then})),
                       "1 step: an input or a target has an infinity"));
  EXPECT_TRUE(contains(outcome(step(handle, {waves(4, 3)}, {then})), "must count the same samples"));
  must(step(handle, {x}, {waves(5, 8)}));
  must(predict(handle, {x}, {then}));
  must(fulmen_metric(handle.get(), "early", &loss));
  EXPECT_EQ(loss, 3);
  must(fulmen_finish(handle.get()));

  const torch::Tensor now = torch::zeros({5, 8});
  must(predict(create(config + "predict_only: true"), {x}, {now}));
  EXPECT_TRUE(now.equal(then));
  must(fulmen_finish(create(config + "trainer.run_name: never_begun").get()));
  const std::string classifier = quiet_config() + "model: {mlp: [6], loss: cross_entropy}\n";
  const torch::Tensor classes = torch::zeros({5}, torch::kInt);
  EXPECT_TRUE(contains(outcome(step(create(classifier), {x}, {classes})), "how many classes"));
  const Handle told = create(classifier + "model.class_weights: [1, 1, 1]");
  must(step(told, {x}, {classes}));
  must(step(told, {x}, {classes + 2}));
}

}  // namespace
}  // namespace fulmen::testing
