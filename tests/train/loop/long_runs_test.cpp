// Validations by the clock, and saving after a fit has returned.
#include <thread>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using LongRuns = Sandbox;
using namespace std::chrono_literals;

TEST_F(LongRuns, ValidateByTheClockAtTheSameStepsOnAllRanks) {
  struct Timed : Net {
    Timed() { register_state("validations", validations); }
    void on_validation_start(Context& ctx) override {
      validations.emplace_back(ctx.global_step(), ctx.elapsed().count());
      require_agreement(ctx, to_value(validations));
    }
    std::vector<std::pair<std::int64_t, double>> validations;
  } model;
  model.in_training = [](Context& ctx) { std::this_thread::sleep_for(ctx.rank() * 10ms); };
  TrainerOptions options =
      quiet({.devices = 2, .max_epochs = 20, .num_sanity_val_steps = 0, .val_check_interval = 50ms});
  Trainer(options).fit(model, loader_of(16), loader_of(4));
  ASSERT_GE(model.validations.size(), 7);  // 40 steps take 400 ms at least.
  EXPECT_EQ(model.validations.back().first, 40);
  model.validations.pop_back();  // The last one does not wait for the clock.
  for (double before = 0; const auto& [step, seconds] : model.validations) {
    EXPECT_GE(seconds - std::exchange(before, seconds), 0.05) << step;
  }

  model.validations.clear();
  options.val_check_interval = 1h;
  options.max_epochs = 2;
  options.enable_checkpointing = true;
  EXPECT_EQ(Trainer(options).fit(model, loader_of(16), loader_of(4)).best.value().step, 4);
  EXPECT_EQ(model.validations.size(), 1);
  EXPECT_ERROR("val_check_interval is 0", Trainer({.val_check_interval = 0s}));
}

TEST_F(LongRuns, ACheckpointAfterTheFitResumesExactly) {
  for (int kind = 0; kind < 8; ++kind) {
    const bool averages = (kind & 1) != 0;
    const int devices = (kind & 2) != 0 ? 2 : 1;
    const int first_steps = (kind & 4) != 0 ? 7 : 12 / devices;  // Within an epoch, and at the end of one.
    const auto train = [&](int steps, const char* from) {
      seed_everything(3);
      Net model;
      model.dropout = 0.3;
      model.optimizers = [&](Context&) -> Optimizers {
        return {torch::optim::Adam(model.parameters(), 0.01), StepLR({.gamma = 0.5})};
      };
      Trainer trainer(quiet({.devices = devices, .max_steps = steps}));
      if (averages) trainer.add<EMAWeightAveraging>({.decay = 0.5});
      trainer.add<LambdaCallback>(
          {.on_save_checkpoint = [](Context& ctx) { ctx.checkpoint()["own"] = ctx.global_step(); }});
      trainer.fit(model, loader_of(48, {.batch_size = 4, .shuffle = true}), {.ckpt_path = from});
      trainer.test(model, loader_of(4));
      EXPECT_EQ(trainer.save_checkpoint("after.ckpt"), fs::absolute("after.ckpt"));
      EXPECT_EQ(read_checkpoint("after.ckpt").at("own"), Value(steps));
      Net loaded;
      load_weights(loaded, "after.ckpt");
      EXPECT_EQ(distance(loaded, model), 0);
      return Value(flat_weights(model));
    };
    train(first_steps, "");
    const Value resumed = train(30, "after.ckpt");
    EXPECT_EQ(resumed, train(30, "")) << kind;
  }
}

TEST_F(LongRuns, ACheckpointAfterTheFitIsItsRunsLastUnlessTheWeightsHaveChanged) {
  Net model;
  Trainer trainer(logged({.enable_checkpointing = false, .max_steps = 3}));
  trainer.add<EMAWeightAveraging>({.decay = 0.5});
  trainer.add<LambdaCallback>({.on_save_checkpoint = [](Context& ctx) {
    ctx.checkpoint()["own"] =
        Value::List{ctx.callback_metrics().at("val_loss"), ctx.log_dir().filename().string()};
  }});
  const FitResult fit = trainer.fit(model, loader_of(12), loader_of(4));
  const fs::path whole = trainer.save_checkpoint("whole.ckpt");
  EXPECT_EQ(read_checkpoint(whole).at("own"), Value(Value::List{fit.metrics.at("val_loss"), "version_0"}));
  EXPECT_EQ(said("have changed since the fit"), 0);

  model.fc1->weight.detach().mul_(2);
  trainer.save_checkpoint("changed.ckpt");
  EXPECT_EQ(said("have changed since the fit"), 1);
  EXPECT_EQ(read_checkpoint("changed.ckpt").find("current_model_state"), nullptr);
  EXPECT_EQ(trainer.fit(model, loader_of(12), loader_of(4), {.ckpt_path = "last"}).log_dir, fit.log_dir);
  EXPECT_EQ(said("whole.ckpt\", at step 3"), 1);
}

TEST_F(LongRuns, OnlyASaveWarnsThatACutEpochCannotResume) {
  Net model;
  model.register_buffer("ballast", torch::zeros({20'000'000}, torch::kByte));
  Trainer trainer(quiet({.max_steps = 1}));
  trainer.add<LambdaCallback>({.on_train_epoch_end = [&](Context&) { model.fc1->weight.detach().mul_(2); }});
  trainer.fit(model, loader_of(16));
  trainer.save_checkpoint("weights.ckpt", {.weights_only = true});
  EXPECT_EQ(said("cannot resume exactly"), 0);
  trainer.save_checkpoint("whole.ckpt");
  EXPECT_EQ(said("cannot resume exactly"), 1);
}

TEST_F(LongRuns, ACheckpointAfterTheFitIsRefusedWhereItCannotBeWhole) {
  Trainer trainer(quiet({.devices = 2, .max_steps = 2, .shard = Shard::optimizer}));
  EXPECT_ERROR("fit first", trainer.save_checkpoint("x.ckpt"));
  {
    Net model;
    model.optimizers = [&](Context&) { return torch::optim::Adam(model.parameters(), 0.01); };
    trainer.fit(model, loader_of(16));
    EXPECT_ERROR("was sharded", trainer.save_checkpoint("x.ckpt"));
    EXPECT_EQ(read_state_dict(trainer.save_checkpoint("x.ckpt", {.weights_only = true})).size(), 4);
  }
  EXPECT_ERROR("is gone", trainer.save_checkpoint("x.ckpt", {.weights_only = true}));

  Net model;
  Trainer cleared(quiet({.max_steps = 1}));
  cleared.add<Rows>();
  cleared.fit(model, stream_loader([] { return samples(4); }));
  cleared.clear();
  EXPECT_ERROR("is gone", cleared.save_checkpoint("x.ckpt"));
}

TEST_F(LongRuns, ARemoteDirIsCheckedAtOnceAndShowsNoSecret) {
  for (const char* url : {"s3://key:secret@bucket/x", "s3://key:se/cret@bucket", "abfs://b/x?sig=secret",
                          "abfs://account:secret@host/x", "abfs://account@secret@host/x"}) {
    const std::string error = error_of([&] { Trainer({.remote_dir = url}); });
    EXPECT_TRUE(contains(error, "AWS_SECRET_ACCESS_KEY"));
    EXPECT_FALSE(contains(error, "cret"));
  }
  EXPECT_ERROR("a URL such as", Trainer({.remote_dir = "bucket/x"}));
  EXPECT_ERROR("link the program with it", Trainer({.remote_dir = "s3://bucket/x?region=eu-west-1"}));
}

}  // namespace
}  // namespace fulmen::testing
