// Ranks that the program has started by itself. tests/solvers has those of a real MPI.
#include <csignal>
#include <thread>

#include <c10/core/CPUAllocator.h>

#include <fulmen/checkpoint/weights.h>
#include <fulmen/trainer/recompute.h>

#include "frontends/c/calls.h"
#include "frontends/c/ranks.h"

namespace fulmen::testing {
namespace {

using Communicators = Sandbox;

TEST_F(Communicators, RanksWithUnequalSamplesOrNoneEqualOneProcess) {
  const std::vector<std::vector<std::int64_t>> counts = {
      {2, 3, 4}, {0, 5, 1}, {0, 0, 3}, {0, 0, 0}, {4, 0, 0}};
  const auto train = [&](const fulmen_communicator& ranks, const std::string& file) {
    const Handle handle =
        create(block_config() + "model.stay_in_eval: true\ntrainer.precision: fp64", nullptr, &ranks);
    std::ostringstream said;
    for (const std::vector<std::int64_t>& round : counts) {
      const std::int64_t total = std::reduce(round.begin(), round.end());
      const auto own = [&](std::int64_t columns) {
        const torch::Tensor all = waves(total, columns);
        return ranks.size == 1 ? all : all.split_with_sizes(round).at(static_cast<std::size_t>(ranks.rank));
      };
      if (ranks.rank == ranks.size - 1) {
        must(predict(handle, {waves(2, 4)}, {torch::zeros({2, 8})}));
        must(fulmen_log(handle.get(), "total", static_cast<double>(total)));
      }
      std::array<double, 3> values{};
      const bool gives_no_arrays = ranks.rank == 1 && own(4).size(0) == 0;
      must(gives_no_arrays ? step(handle, {}, {}, values.data())
                           : step(handle, {own(4)}, {own(8)}, values.data()));
      must(validate(handle, {own(4)}, {own(8)}, &values[1]));
      must(fulmen_metric(handle.get(), "total", &values[2]));
      said << values[0] << ' ' << values[1] << ' ' << values[2] << '\n';
    }
    must(fulmen_save(handle.get(), file.c_str()));
    must(fulmen_finish(handle.get()));
    return said.str();
  };
  const std::string alone = on_ranks(1, [&](const auto& ranks) { return train(ranks, "one.ckpt"); }).front();
  EXPECT_TRUE(contains(alone, "nan nan 0\n"));
  // The second job shows that the first has left nothing behind.
  const auto twice = [&](const auto& ranks) {
    return train(ranks, "first.ckpt") + train(ranks, "three.ckpt");
  };
  EXPECT_EQ(on_ranks(3, twice), std::vector(3, alone + alone));
  const StateDict three = read_state_dict("three.ckpt");
  for (const auto& one : read_state_dict("one.ckpt")) EXPECT_TRUE(one->allclose(three[one.key()], 0, 1e-9));
}

/// It has batch norm, and predicts a random number.
struct Sampler : Model<> {
  torch::Tensor training_step(const Batch& batch, Context& /*ctx*/) override {
    return torch::mse_loss(norm(head(batch.data.view({batch.data.size(0), -1}))), batch.target);
  }
  void predict_step(const Batch& batch, Context& ctx) override {
    ctx.collect("output", torch::rand_like(batch.data));
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 0.1); }

  torch::nn::Linear head = register_module("head", torch::nn::Linear(4, 8));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(8));
};

TEST_F(Communicators, BatchNormTakesRanksWithoutSamplesAndEachPredictsItsOwnNumbers) {
  const auto train = [](const fulmen_communicator& ranks) {
    const Handle handle = create(quiet_config(), c::model<Sampler>(), &ranks);
    std::ostringstream said;
    for (const std::int64_t first : {6, 2, 6, 0}) {  // The samples of rank 0, out of 6.
      const auto own = [&](std::int64_t columns) {
        const torch::Tensor all = waves(6, columns, first);
        return ranks.size == 1 ? all : all.tensor_split(at::IntArrayRef{first}).at(ranks.rank);
      };
      must(first == 0 && own(4).size(0) == 0 ? step(handle, {}, {}) : step(handle, {own(4)}, {own(8)}));
      const torch::Tensor drawn = torch::zeros({1, 4});
      must(predict(handle, {waves(1, 4)}, {drawn}));
      said << drawn[0][0].item<double>() << ' ';
    }
    must(fulmen_save(handle.get(), ranks.size == 1 ? "one.ckpt" : "two.ckpt"));
    must(fulmen_finish(handle.get()));
    return said.str();
  };
  on_ranks(1, train);
  std::set<double> draws;
  for (const std::string& said : on_ranks(2, train)) {
    std::istringstream numbers(said);
    for (double number = 0; numbers >> number;) draws.insert(number);
  }
  EXPECT_EQ(draws.size(), 8);
  const StateDict two = read_state_dict("two.ckpt");
  for (const auto& one : read_state_dict("one.ckpt"))
    EXPECT_TRUE(one->allclose(two[one.key()], 1e-4, 1e-5)) << one.key();
}

Communicator communicator_of(const fulmen_communicator& ranks) {
  const auto all_gather = [ranks](const void* own, void* all, std::size_t bytes) {
    ranks.all_gather(ranks.context, own, all, bytes);
  };
  return {.all_gather = all_gather, .rank = ranks.rank, .world_size = ranks.size};
}

// This program has one copy of Fulmen, and the C library has another.
TEST_F(Communicators, TwoCopiesOfFulmenShareTheDispatcher) {
  const auto in_the_library = [](const fulmen_communicator& ranks) {
    const Handle handle =
        create(block_config() + "model.recompute: [norm]\ntrainer: {compile: true, shard: optimizer}\n",
               nullptr, &ranks);
    double loss = 0;
    for (int round = 0; round < 3; ++round)
      must(step(handle, {waves(4, 4, ranks.rank)}, {waves(4, 8, round)}, &loss));
    return detail::concat(std::hexfloat, loss);
  };
  const auto in_the_program = [](const fulmen_communicator& ranks) {
    Net model;
    const auto block = [norm = model.register_module("norm", torch::nn::BatchNorm1d(8))](
                           const torch::Tensor& x) mutable { return norm->forward(x).relu(); };
    model.between = [block](const torch::Tensor& x) { return recompute(block, x); };
    Trainer({.accelerator = "cpu",
             .communicator = communicator_of(ranks),
             .compile = true,
             .enable_checkpointing = false,
             .enable_model_summary = false,
             .enable_progress_bar = false,
             .logger = false,
             .max_steps = 3,
             .shard = Shard::optimizer})
        .fit(model, loader_of(24));
    return detail::concat(std::hexfloat, flat_weights(model).sum().item<double>());
  };
  const std::string library = on_ranks(2, in_the_library)[0];
  const std::string program = on_ranks(2, in_the_program)[0];
  ASSERT_TRUE(library.starts_with("0x") && contains(program, "0x")) << library << program;
  const auto in_turns = [](const auto& first, const auto& second) {
    return on_ranks(2, [&](const fulmen_communicator& ranks) {
      std::string all = first(ranks);
      all += second(ranks);
      return all + first(ranks);
    })[0];
  };
  EXPECT_EQ(in_turns(in_the_library, in_the_program), library + program + library);
  EXPECT_EQ(in_turns(in_the_program, in_the_library), program + library + program);
}

TEST_F(Communicators, TheAllocatorIsLibTorchsAgainAfterAFailedBackwardPass) {
  const auto body = [](const fulmen_communicator& ranks) {
    const c10::Allocator* usual = c10::GetCPUAllocator();
    std::set<const c10::Allocator*> seen;
    Net model;
    model.between = [&](const torch::Tensor& x) {
      seen.insert(c10::GetCPUAllocator());
      x.register_hook([&](const torch::Tensor&) {
        seen.insert(c10::GetCPUAllocator());
        throw Error("it blew up");
      });
      return x;
    };
    Trainer trainer({.accelerator = "cpu", .communicator = communicator_of(ranks), .max_steps = 1});
    require(contains(error_of([&] { trainer.fit(model, loader_of(8)); }), "it blew up"), "the fit fails");
    require(seen.size() == 1, "the allocator stays while a loader's threads may run");
    return std::string(c10::GetCPUAllocator() == usual ? "usual" : "another");
  };
  EXPECT_EQ(on_ranks(2, body), std::vector<std::string>(2, "usual"));
}

TEST_F(Communicators, ADeadRankIsAnErrorAtTheOthersNextCall) {
  for (const int victim : {0, 2}) {
    const std::vector<std::string> said = on_ranks(3, [&](const fulmen_communicator& ranks) {
      const Handle handle = create(block_config(), nullptr, &ranks);
      must(step(handle, {waves(5, 4)}, {waves(5, 8)}));
      must(fulmen_save(handle.get(), nullptr));
      // Longer than a rank within a call is given to notice.
      std::this_thread::sleep_for(std::chrono::milliseconds(ranks.rank == 1 && victim == 2 ? 4000 : 200));
      if (ranks.rank == victim) std::raise(SIGKILL);
      const std::string first = outcome(step(handle, {waves(5, 4)}, {waves(5, 8)}));
      return first + ", " + outcome(fulmen_finish(handle.get()));
    });
    const std::string cause = "rank " + std::to_string(victim) + " died";
    const std::string error =
        detail::concat("3 step: ", cause, ", 2 finish: the fit has failed earlier: ", cause);
    EXPECT_EQ(said[1], error);
    EXPECT_EQ(said[2 - static_cast<std::size_t>(victim)], error);
  }
}

TEST_F(Communicators, AConfigThatOneRankCannotUseFailsOnAll) {
  const std::vector<std::string> said = on_ranks(2, [](const fulmen_communicator& ranks) {
    create(block_config() + (ranks.rank == 1 ? "sede: 1" : ""), nullptr, &ranks);
    return std::string("made");
  });
  EXPECT_TRUE(contains(said[0], "rank 1 cannot use its config"));
  EXPECT_TRUE(contains(said[1], "did you mean \"seed\""));
}

TEST_F(Communicators, AModelThatOneRankCannotReadFailsOnAll) {
  const std::vector<std::string> said = on_ranks(2, [](const fulmen_communicator& ranks) {
    create(block_config() + (ranks.rank == 1 ? "model.file: none.pt2" : ""), nullptr, &ranks);
    return std::string("made");
  });
  EXPECT_TRUE(contains(said[0], "rank 1 cannot build its model: cannot read \"none.pt2\""));
}

TEST_F(Communicators, ConflictingOptionsAreRefused) {
  EXPECT_ERROR("rank is 2", Trainer({.communicator = Communicator{.rank = 2}}));
  EXPECT_ERROR("all_gather is empty", Trainer({.communicator = Communicator{.world_size = 2}}));
  EXPECT_ERROR("leave both options unset", Trainer({.communicator = Communicator{}, .devices = 2}));
  EXPECT_ERROR("leave strategy unset",
               Trainer({.communicator = Communicator{}, .strategy = Strategy::ddp_spawn}));
}

}  // namespace
}  // namespace fulmen::testing
