// What a loop of one's own has beyond steps: predictions, its own metrics, and a replay buffer.
#include <random>
#include <thread>

#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/replay_buffer.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Steppers = Sandbox;
using Replay = Sandbox;

struct NoisyPredictor : Net {
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(8));

  NoisyPredictor() {
    dropout = 0.3;
    between = [this](const torch::Tensor& hidden) { return norm(hidden); };
  }

  void predict_step(const Batch& batch, Context& ctx) override {
    require(ctx.stage() == Stage::predict && !is_training() && !at::GradMode::is_enabled(), "it predicts");
    ctx.collect("noise", torch::rand({1}));
    ctx.collect("guess", forward(batch.data));
  }
};

TEST_F(Steppers, PredictionsLeaveTheBitsOfAFitAlone) {
  for (std::uint32_t seed = 0; seed < 8; ++seed) {
    const auto train = [seed](bool predicts) {
      seed_everything(seed);
      std::mt19937 dice(seed);
      NoisyPredictor model;
      Trainer trainer(quiet({.accumulate_grad_batches = 1 + (seed % 3),
                             .compile = seed % 2 == 0,
                             .precision = seed % 4 == 3 ? Precision::bf16_mixed : Precision::fp32,
                             .strategy = Strategy::ddp}));
      if (seed > 2) trainer.add<EMAWeightAveraging>({.decay = 0.5});
      auto stepper = trainer.stepper(model);
      for (int step = 0; step < 9; ++step) {
        if (predicts && dice() % 2 == 0) stepper.predict(samples(3));
        if (predicts && dice() % 3 == 0) {
          EXPECT_ANY_THROW(stepper.predict({torch::ones({2, 7}), {}}));
        }
        stepper.step(samples(4 + step));
      }
      const Metrics metrics = stepper.finish().metrics;
      return Value(
          Value::List{flat_weights(model), to_value(model.buffers()), to_value(metrics), torch::rand({2})});
    };
    EXPECT_EQ(train(true), train(false)) << seed;
  }
}

TEST_F(Steppers, PredictWithTheAveragedWeights) {
  NoisyPredictor model;
  Trainer trainer(quiet({}));
  trainer.add<EMAWeightAveraging>({.decay = 0.5});
  auto stepper = trainer.stepper(model);
  for (int step = 0; step < 5; ++step) stepper.step(samples(8));
  const torch::Tensor trained = flat_weights(model);
  const torch::Tensor guess = stepper.predict(samples(3)).at("guess");
  EXPECT_TRUE(flat_weights(model).equal(trained) && model.is_training());
  stepper.finish();  // It leaves the average in the model.
  model.eval();
  EXPECT_FALSE(flat_weights(model).equal(trained));
  EXPECT_TRUE(guess.allclose(model.forward(samples(3).data)));
  EXPECT_ERROR("has finished", stepper.predict(samples(3)));
}

TEST_F(Steppers, APredictionCanNeitherLogNorCommunicate) {
  struct Talker : Net {
    Hook talk;
    void predict_step(const Batch& /*batch*/, Context& ctx) override { talk(ctx); }
  } model;
  Trainer trainer(quiet({}));
  auto stepper = trainer.stepper(model);
  model.talk = [](Context& ctx) { ctx.log("x", 1); };
  EXPECT_ERROR("cannot be logged from predict_step", stepper.predict(samples(1)));
  model.talk = [](Context& ctx) { ctx.barrier(); };
  EXPECT_ERROR("is collective", stepper.predict(samples(1)));
  model.in_training = [&](Context&) { stepper.predict(samples(1)); };
  EXPECT_ERROR("call it between steps", stepper.step(samples(1)));
}

TEST_F(Steppers, WhatTheLoopLogsGetsARowAndSurvivesAResume) {
  const auto rows_of = [](bool resumes) {
    Net model;
    Trainer trainer(quiet({}));
    const Rows& rows = trainer.add<Rows>();
    auto stepper = trainer.stepper(model, {.ckpt_path = resumes ? "saved.ckpt" : ""});
    if (!resumes) {
      stepper.step(samples(4));
      stepper.log("residual", 1);
      stepper.log("residual", 2);
      stepper.save_checkpoint("saved.ckpt");
    }
    stepper.step(samples(4));
    EXPECT_EQ(stepper.callback_metrics().at("residual"), 1.5);
    stepper.log("residual", 7);
    EXPECT_EQ(stepper.finish().metrics.at("residual"), 7);
    std::vector<double> residuals;
    for (const auto& [step, row] : rows.rows) {
      if (row.contains("residual")) residuals.push_back(row.at("residual"));
    }
    return residuals;
  };
  EXPECT_EQ(rows_of(false), (std::vector{1.5, 7.}));
  EXPECT_EQ(rows_of(true), (std::vector{1.5, 7.}));
}

/// The step of the checkpoint that is left if a fit with that much training time takes a step and is
/// abandoned.
std::optional<std::int64_t> step_saved_after(double seconds,
                                             const std::vector<ModelCheckpointOptions>& savers) {
  Net model;
  {
    Trainer trainer(quiet({}));
    auto stepper = trainer.stepper(model);
    stepper.step(samples(4));
    stepper.save_checkpoint("aged.ckpt");
  }
  Value aged = read_checkpoint("aged.ckpt");
  aged["fulmen"]["resume"]["elapsed"] = seconds;
  write_checkpoint(aged, "aged.ckpt");

  fs::path last;
  {
    TrainerOptions options = quiet({});
    options.enable_checkpointing = true;
    Trainer trainer(options);
    trainer.add<OnExceptionCheckpoint>();
    for (const ModelCheckpointOptions& saver : savers) trainer.add<ModelCheckpoint>(saver);
    auto stepper = trainer.stepper(model, {.ckpt_path = "aged.ckpt"});
    for (int step = 0; step < 3; ++step) stepper.step(samples(4));
    last = stepper.context().log_dir() / "checkpoints/last.ckpt";
  }
  return fs::exists(last) ? std::optional(read_checkpoint(last).at("global_step").as_int()) : std::nullopt;
}

TEST_F(Steppers, AFitThatNeverValidatesIsSavedEveryTenMinutes) {
  EXPECT_EQ(step_saved_after(300, {}), std::nullopt);
  EXPECT_EQ(step_saved_after(600, {}), 2);
  EXPECT_EQ(step_saved_after(600, {{.monitor = minimize("val_loss")}}), 2);
  EXPECT_EQ(step_saved_after(600, {{.save_top_k = 0}}), std::nullopt);
  EXPECT_EQ(step_saved_after(600, {{.every_n_train_steps = 100}}), std::nullopt);
  EXPECT_EQ(step_saved_after(600, {{}, {.every_n_train_steps = 100, .save_last = true}}), std::nullopt);
}

std::set<std::int64_t> held_by(ReplayBuffer<torch::Tensor>& replay) {
  const torch::Tensor drawn = replay.sample(2000);
  return {drawn.const_data_ptr<std::int64_t>(), drawn.const_data_ptr<std::int64_t>() + drawn.numel()};
}

std::set<std::int64_t> numbers_from(std::int64_t first, std::int64_t end) {
  const auto all = std::views::iota(std::max<std::int64_t>(first, 0), end);
  return {all.begin(), all.end()};
}

TEST_F(Replay, HoldsTheLatestSamplesAlsoAfterAResumeWithAnotherCapacity) {
  for (std::uint32_t seed = 0; seed < 30; ++seed) {
    std::mt19937 dice(seed);
    std::int64_t added = 0;
    std::int64_t held = 0;
    for (const char* from : {"", "saved.ckpt", "saved.ckpt"}) {
      const auto capacity = static_cast<std::int64_t>(1 + (dice() % 12));
      Adder model;
      Trainer trainer(quiet({}));
      auto& replay = trainer.add<ReplayBuffer<torch::Tensor>>({.capacity = capacity});
      auto stepper = trainer.stepper(model, {.ckpt_path = from});
      for (int round = 0; round < 3; ++round) {
        const auto count = static_cast<std::int64_t>(added == 0 ? 1 : dice() % (round == 2 ? 16 : 4));
        replay.add(torch::arange(added, added + count));
        added += count;
        held = std::min(held + count, capacity);
        ASSERT_EQ(replay.size(), held) << seed;
        ASSERT_EQ(held_by(replay), numbers_from(added - held, added)) << seed;
      }
      stepper.save_checkpoint("saved.ckpt");
    }
  }
  EXPECT_GT(said("the oldest are dropped"), 0);
}

TEST_F(Replay, DrawsEachSampleAlike) {
  ReplayBuffer<torch::Tensor> replay({.capacity = 10});
  replay.add(torch::arange(7));
  replay.add(torch::arange(7, 14));
  const torch::Tensor counts = replay.sample(100'000).bincount().slice(0, 4);
  EXPECT_LT((counts - 10'000).abs().max().item<std::int64_t>(), 400);  // Four standard deviations.
}

TEST_F(Replay, RefusesBatchesThatDoNotFit) {
  ReplayBuffer<> replay({.capacity = 10});
  EXPECT_ERROR("it is empty", replay.sample(1));
  EXPECT_ERROR("a row for each sample", replay.add({torch::ones({2, 4}), torch::ones({3})}));
  replay.add(samples(2));
  EXPECT_ERROR("the same shapes and types", replay.add({torch::ones({2, 5}), torch::ones({2, 3})}));
  EXPECT_ERROR("the same shapes and types",
               replay.add({torch::ones({2, 4}, torch::kDouble), torch::ones({2, 3})}));
  EXPECT_EQ(replay.size(), 2);
  EXPECT_ERROR("capacity is 0", ReplayBuffer<>({.capacity = 0}));
}

TEST_F(Replay, ThreadsFillItWhileItIsSampledAndSaved) {
  Net model;
  Trainer trainer(quiet({.max_steps = 40}));
  auto& replay = trainer.add<ReplayBuffer<>>({.capacity = 64});
  trainer.add<ModelCheckpoint>({.every_n_train_steps = 4, .save_top_k = -1});
  const auto fill = [&](const std::stop_token& stop) {
    for (int i = 0; !stop.stop_requested(); ++i, std::this_thread::yield()) {
      replay.add({torch::full({5, 4}, i % 8 / 8.), torch::full({5, 3}, i % 8 / 8.)});
    }
  };
  const auto is_whole = [](const Example& rows) { return rows.data.slice(1, 1).equal(rows.target); };
  replay.add({torch::zeros({1, 4}), torch::zeros({1, 3})});
  model.in_training = [&](Context& ctx) { require(is_whole(ctx.batch<Example>()), "no sample is torn"); };
  {
    const std::jthread first(fill);
    const std::jthread second(fill);
    trainer.fit(model, stream_loader([&] { return replay.sample(16); }));
  }
  EXPECT_EQ(files_in("runs/version_0/checkpoints").size(), 10);
  for (const std::string& name : files_in("runs/version_0/checkpoints")) {
    Trainer reader(quiet({}));
    auto& restored = reader.add<ReplayBuffer<>>({.capacity = 64});
    reader.stepper(model, {.ckpt_path = "runs/version_0/checkpoints/" + name});
    EXPECT_TRUE(is_whole(restored.sample(500))) << name;
  }
}

}  // namespace
}  // namespace fulmen::testing
