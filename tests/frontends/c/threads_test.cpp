// Several threads on one handle. The preset tsan runs these too.
#include <atomic>
#include <latch>
#include <thread>

#include "frontends/c/calls.h"

namespace fulmen::testing {
namespace {

using Threads = Sandbox;

void on_threads(int count, const std::function<void(int)>& body) {
  std::latch start(count);
  std::vector<std::jthread> team;
  team.reserve(static_cast<std::size_t>(count));
  for (int thread = 0; thread < count; ++thread) {
    team.emplace_back([&, thread] {
      start.arrive_and_wait();
      body(thread);
    });
  }
}

/// It counts its predictions, without a lock.
struct Counter : Model<> {
  torch::Tensor training_step(const Batch& batch, Context& /*ctx*/) override {
    return torch::mse_loss(net(batch.data), batch.target);
  }
  void predict_step(const Batch& batch, Context& ctx) override {
    ++calls;
    ctx.collect("output", net(batch.data));
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 0.1); }

  torch::nn::Linear net = register_module("net", torch::nn::Linear(4, 8));
  std::int64_t calls = 0;
};

TEST_F(Threads, AnyNumberPredictAtOnceAndGetTheBitsOfOne) {
  const std::string average = "callbacks.EMAWeightAveraging.decay: 0.5\n";
  std::vector<Handle> handles;
  handles.push_back(create(block_config() + average));
  handles.push_back(
      create(quiet_config() + "model: {mlp: [16], loss: mse, standardize: true}\ntrainer.compile: true"));
  handles.push_back(create(quiet_config() + average, c::model<Counter>()));
  constexpr int threads = 6;
  constexpr int calls = 30;
  // Calls of several sizes and kinds, and on all handles in turn.
  const auto call = [&](int number) {
    const Handle& handle = handles[static_cast<std::size_t>(number) % handles.size()];
    const torch::Tensor x = waves(1 + (number % 4), 4, number);
    const torch::Tensor y = torch::zeros({x.size(0), 8});
    const torch::Tensor dx = torch::zeros_like(x);
    std::int64_t steps = 0;
    EXPECT_EQ(outcome(predict(handle, {x}, {y})), "0");
    if (number % 7 == 0) {
      EXPECT_EQ(outcome(input_gradient(handle, {x}, {y}, {dx})), "0");
    }
    EXPECT_EQ(outcome(fulmen_global_step(handle.get(), &steps)), "0");
    return Value(Value::List{y, dx, steps});
  };
  for (int round = 0; round < 3; ++round) {
    for (const Handle& handle : handles) must(step(handle, {waves(5, 4, round)}, {waves(5, 8)}));
    std::vector<Value> together(static_cast<std::size_t>(threads) * calls);
    on_threads(threads, [&](int thread) {
      for (int number = thread * calls; number < (thread + 1) * calls; ++number)
        together[number] = call(number);
    });
    for (int number = 0; number < threads * calls; ++number)
      ASSERT_EQ(together[number], call(number)) << number;
  }
}

TEST_F(Threads, AClashWithAStepIsRefusedAndChangesNothing) {
  const std::string config = block_config() + "callbacks.EMAWeightAveraging.decay: 0.5\n";
  const Handle plain = create(config);
  const Handle handle = create(config);
  constexpr int steps = 30;
  std::atomic<int> taken = 0;
  std::atomic<int> clashes = 0;
  const auto has_worked = [&](int status) {
    if (status == FULMEN_OK) return true;
    EXPECT_TRUE(contains(outcome(status), "another call is running"));
    EXPECT_EQ(status, FULMEN_REFUSED);
    ++clashes;
    return false;
  };
  on_threads(4, [&](int thread) {
    while (taken < steps || clashes == 0) {
      if (thread > 0) has_worked(predict(handle, {waves(thread, 4)}, {torch::zeros({thread, 8})}));
      if (thread > 0) std::this_thread::sleep_for(std::chrono::microseconds(300));
      if (thread == 0 && has_worked(step(handle, {waves(5, 4, taken)}, {waves(5, 8)}))) ++taken;
    }
  });
  for (int round = 0; round < taken; ++round) must(step(plain, {waves(5, 4, round)}, {waves(5, 8)}));
  EXPECT_EQ(weights_of(handle), weights_of(plain));
}

/// It calls its own handle from within a prediction.
struct Nesting : Counter {
  void predict_step(const Batch& batch, Context& ctx) override {
    const int status = predict(*own_handle, {batch.data}, {torch::zeros({1, 8})});
    ctx.collect("output", torch::full({1, 8}, status));
  }
  static inline const Handle* own_handle = nullptr;
};

TEST_F(Threads, ACallFromWithinACallIsRefused) {
  const Handle handle = create(quiet_config(), c::model<Nesting>());
  Nesting::own_handle = &handle;
  const torch::Tensor status = torch::zeros({1, 8});
  must(predict(handle, {waves(1, 4)}, {status}));
  EXPECT_EQ(status[0][0].item<int>(), FULMEN_REFUSED);
}

}  // namespace
}  // namespace fulmen::testing
