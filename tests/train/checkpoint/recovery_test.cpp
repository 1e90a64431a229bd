#include <csignal>
#include <sys/wait.h>
#include <thread>

#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>
#include <fulmen/tuner/tuner.h>

#include "support/support.h"

// A resume finds and restores everything, or says what it could not.
namespace fulmen::testing {
namespace {

using Recovery = Sandbox;
using Names = std::set<std::string>;

/// Runs `work` in a process of its own, and returns the signal that ended that.
int signal_that_ends(const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) _exit(error_of(work).empty() ? 1 : 0);
  int status = 0;
  waitpid(child, &status, 0);
  return WIFSIGNALED(status) ? WTERMSIG(status) : 0;
}

Hook kill_at(bool armed, std::int64_t step, int signal = SIGKILL) {
  return [=](Context& ctx) {
    if (armed && ctx.global_step() == step) std::raise(signal);
  };
}

TEST_F(Recovery, ASaveAfterACutEpochUndoesItsLastHooksOrSaysThatItCannot) {
  const auto fit = [](std::int64_t bytes, bool has_saver, std::int64_t steps, const RunOptions& options) {
    Adder model;
    model.register_buffer("ballast", torch::zeros({bytes}, torch::kByte));
    Trainer trainer(quiet({.max_steps = steps}));
    if (has_saver) trainer.add<ModelCheckpoint>({.save_top_k = 0});
    trainer.add<LambdaCallback>({.on_train_end = [](Context& ctx) { ctx.save_checkpoint("end.ckpt"); },
                                 .on_train_epoch_end = [&](Context&) { model.w.detach().mul_(10); }});
    trainer.fit(model, ones(), options);
    return model.value();
  };
  constexpr std::int64_t large = 20'000'000;
  for (const auto& [bytes, has_saver] : {std::pair<std::int64_t, bool>(1, false), {large, true}}) {
    EXPECT_EQ(fit(bytes, has_saver, 2, {}), 20);
    EXPECT_EQ(fit(bytes, has_saver, 4, {.ckpt_path = "end.ckpt"}), 40);
  }
  EXPECT_EQ(said("cannot resume exactly"), 0);
  fit(large, false, 2, {});
  EXPECT_EQ(said("cannot resume exactly"), 1);
}

TEST_F(Recovery, ACutEpochTakesBackSchedulersAndTensorsOutsideTheModel) {
  const auto fit = [](std::int64_t steps, const RunOptions& options) {
    Adder model;
    model.automatic_optimization = false;
    const torch::Tensor outside = torch::zeros({}, torch::requires_grad());
    model.optimizers = [&](Context&) -> Optimizers {
      return {torch::optim::SGD({model.w, outside}, 1), ExponentialLR({.gamma = 0.5})};
    };
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      ctx.optimizers()[0].zero_grad();
      ctx.backward(model.loss(x) - outside);
      ctx.step(ctx.optimizers()[0]);
      return torch::Tensor();
    };
    Trainer trainer(quiet({.max_steps = steps}));
    trainer.add<LambdaCallback>({.on_train_end = [](Context& ctx) { ctx.save_checkpoint("end.ckpt"); },
                                 .on_train_epoch_end =
                                     [&](Context& ctx) {
                                       ctx.optimizers().scheduler().step();
                                       outside.detach().mul_(0.5);
                                     }});
    trainer.fit(model, ones(), options);
    return std::pair(model.value(), outside.item<double>());
  };
  fit(2, {});
  EXPECT_EQ(fit(8, {.ckpt_path = "end.ckpt"}), std::pair(6.0, 2.0));
}

TEST_F(Recovery, ARenamedOrCopiedProjectKeepsItsTopK) {
  for (const bool copied : {false, true}) {
    const auto fit = [](const fs::path& project, int epochs) {
      Adder model;
      model.score = [](Context& ctx) { return std::array{1., 4., 2., 3.}.at(ctx.current_epoch()); };
      Trainer trainer(logged({.default_root_dir = project / "runs", .max_epochs = epochs}));
      const auto& saver = trainer.add<ModelCheckpoint>(
          {.dirpath = project / "best", .monitor = minimize("score"), .save_last = true, .save_top_k = 2});
      trainer.fit(model, ones(), ones(), {.ckpt_path = "last"});
      double sum = 0;
      for (const auto& [path, score] : saver.best_k_models()) sum += score;
      return sum;
    };
    const std::string from = copied ? "a" : "c";
    const std::string to = copied ? "b" : "d";
    fit(from, 2);
    copied ? fs::copy(from, to, fs::copy_options::recursive) : fs::rename(from, to);
    EXPECT_EQ(fit(to, 4), 3);
    EXPECT_EQ(files_in(to + "/best"), (Names{"epoch=0-step=4.ckpt", "epoch=2-step=12.ckpt", "last.ckpt"}));
  }
  EXPECT_EQ(said("at step 8"), 2);
  EXPECT_EQ(files_in("a/best"), (Names{"epoch=0-step=4.ckpt", "epoch=1-step=8.ckpt", "last.ckpt"}));
}

TEST_F(Recovery, ACheckpointThatHasGoneIsNamed) {
  Adder model;
  const FitResult fit = Trainer(logged({.max_epochs = 1})).fit(model, ones());
  fs::remove_all(fit.log_dir / "checkpoints");
  Trainer(logged({.max_epochs = 1})).fit(model, ones(), {.ckpt_path = "last"});
  EXPECT_EQ(said("step=4.ckpt\", is missing"), 1);
}

TEST_F(Recovery, ARequeuedJobThatUsesAFinderGoesOn) {
  for (const int attempt : {0, 1}) {
    EXPECT_EQ(signal_that_ends([&] {
                setenv("SLURM_JOB_ID", "77", 1);
                setenv("SLURM_RESTART_COUNT", attempt == 0 ? "0" : "1", 1);
                Adder model;
                Trainer trainer(logged({.max_epochs = 3}));
                trainer.add<ModelCheckpoint>({.background = false});
                trainer.add<LambdaCallback>({.on_train_epoch_start = kill_at(true, attempt == 0 ? 4 : 0)});
                lr_find(trainer, model, ones(), {.num_training = 3});
                trainer.fit(model, ones());
              }),
              attempt == 0 ? SIGKILL : 0);
  }
  EXPECT_EQ(said("at step 4"), 1);
  EXPECT_EQ(files_in("runs/slurm_77/checkpoints"), Names{"epoch=2-step=12.ckpt"});
}

TEST_F(Recovery, AStopRequestOutlivesAKillButNotTheEndOfItsRun) {
  const auto fit = [](bool killed) {
    Adder model;
    Trainer trainer(logged({.max_epochs = 2, .num_sanity_val_steps = 0}));
    trainer.add<ModelCheckpoint>({.background = false, .every_n_train_steps = 3});
    trainer.add<LambdaCallback>({.on_train_batch_end =
                                     [](Context& ctx) {
                                       if (ctx.global_step() == 3) ctx.request_stop();
                                     },
                                 .on_validation_batch_end = kill_at(killed, 3)});
    return trainer.fit(model, ones(), ones(), {.ckpt_path = "last"}).global_step;
  };
  EXPECT_EQ(signal_that_ends([&] { fit(true); }), SIGKILL);
  EXPECT_EQ(fit(false), 3);
  EXPECT_EQ(fit(false), 8);
}

TEST_F(Recovery, FilesOfWeightsFromAfterTheResumePointAreRemembered) {
  for (const int later_score : {1, 9}) {  // A resume on other hardware need not find that score again.
    fs::remove_all("runs");
    const auto fit = [&](bool killed) {
      Adder model;
      model.score = [&](Context& ctx) {
        return std::array{5., 4., killed ? 1. : later_score, 3.}.at(ctx.current_epoch());
      };
      Trainer trainer(logged({.max_epochs = 4}));
      trainer.add<ModelCheckpoint>(
          {.background = false, .filename = "best", .monitor = minimize("score"), .save_weights_only = true});
      trainer.add<LambdaCallback>({.on_train_batch_end =
                                       [](Context& ctx) {
                                         if (ctx.global_step() == 2)
                                           ctx.save_checkpoint(ctx.log_dir() / "checkpoints/resume.ckpt");
                                       },
                                   .on_train_epoch_start = kill_at(killed, 12)});
      return trainer.fit(model, ones(), ones(), {.ckpt_path = "last"});
    };
    EXPECT_EQ(signal_that_ends([&] { fit(true); }), SIGKILL);
    const FitResult result = fit(false);
    const CheckpointInfo best = result.best.value_or(CheckpointInfo());
    EXPECT_EQ(files_in(result.log_dir / "checkpoints"), (Names{"best.ckpt", "last.ckpt", "resume.ckpt"}));
    EXPECT_EQ(std::tuple(best.score, best.epoch, best.metrics.at("score")), std::tuple(1, 2, 1));
    EXPECT_EQ(read_state_dict(best.path)["w"].item<double>(), 12);
  }
}

TEST_F(Recovery, TheStepAtTheEndOfAStreamIsSavedDespiteASignal) {
  const auto fit = [](bool signalled) {
    Adder model;
    Trainer trainer(logged({.accumulate_grad_batches = 2, .max_epochs = 2}));
    trainer.add<ModelCheckpoint>({.every_n_train_steps = 3, .filename = "{step}", .save_top_k = -1});
    trainer.add<LambdaCallback>({.on_train_batch_start = kill_at(signalled, 2, SIGTERM)});
    return trainer.fit(model, stream_of_ones(5), {.ckpt_path = "last"});
  };
  EXPECT_EQ(signal_that_ends([&] { fit(true); }), SIGTERM);
  EXPECT_EQ(files_in(fit(false).log_dir / "checkpoints"),
            (Names{"interrupted.ckpt", "step=3.ckpt", "step=6.ckpt"}));
}

TEST_F(Recovery, ASignalCutsAValidationShortAndTheResumeRedoesIt) {
  for (const int ranks : {1, 2}) {
    const auto fit = [&](const std::string& run, bool signalled) {
      seed_everything(0);
      Adder model;
      int batches_seen = 0;
      model.register_state("batches_seen", batches_seen, {.per_rank = true});
      model.score = [&](Context& ctx) {
        if (++batches_seen == 2 && signalled && ctx.rank() == ranks - 1) std::raise(SIGTERM);
        if (signalled) std::this_thread::sleep_for(std::chrono::milliseconds(20));
        require(!signalled || batches_seen < 400, "the validation was cut short");
        return batches_seen + torch::rand({}).item<double>() + model.value();
      };
      Trainer trainer(
          logged({.devices = ranks, .max_epochs = 2, .num_sanity_val_steps = 0, .run_name = run}));
      trainer.add<EMAWeightAveraging>({.decay = 0.5});
      const FitResult result = trainer.fit(model, ones(), ones(1000), {.ckpt_path = "last"});
      return std::pair(model.value(), read_text(result.log_dir / "metrics.csv"));
    };
    fs::remove_all("runs");
    EXPECT_EQ(signal_that_ends([&] { fit("parts", true); }), SIGTERM);
    EXPECT_EQ(files_in("runs/parts/checkpoints"), Names{"interrupted.ckpt"});
    EXPECT_EQ(fit("parts", false), fit("whole", false));
  }
}

TEST_F(Recovery, AnEvaluationRestoresRegisteredStateAndLeavesTheFitsRanking) {
  struct Data : DataModule<torch::Tensor> {
    Data() {
      register_state("epochs", epochs);
      register_state("own", own, {.per_rank = true});
    }
    Loader<torch::Tensor> train_dataloader(Context& /*ctx*/) override { return ones(); }
    Loaders<torch::Tensor> val_dataloader(Context& /*ctx*/) override { return ones(); }
    void on_train_epoch_end(Context& /*ctx*/) override { own = ++epochs; }
    int epochs = 0;
    int own = 0;
  };
  struct Tally : Callback {
    Tally() { register_state("epochs", epochs); }
    void on_train_epoch_end(Context& /*ctx*/) override { ++epochs; }
    int epochs = 0;
  };
  Adder model;
  Data data;
  Trainer trainer(logged({.max_epochs = 3}));
  trainer.add<Tally>();
  const auto& saver = trainer.add<ModelCheckpoint>({.monitor = minimize("score"), .save_top_k = 3});
  const auto& stopping = trainer.add<EarlyStopping>({.monitor = minimize("score")});
  trainer.fit(model, data);
  trainer.validate(model, data, {.ckpt_path = "best"});
  EXPECT_EQ(std::tuple(data.epochs, saver.best_k_models().size(), stopping.wait_count()),
            std::tuple(1, 3U, 2));

  Data fresh;
  Trainer other(quiet({}));
  const auto& tally = other.add<Tally>();
  other.validate(model, fresh, {.ckpt_path = "last"});
  EXPECT_EQ(std::tuple(fresh.epochs, fresh.own, tally.epochs), std::tuple(3, 3, 3));
  save_weights(model, "weights.pt");
  other.validate(model, fresh, {.ckpt_path = "weights.pt"});
  EXPECT_EQ(said("has no state for Data"), 1);
}

TEST_F(Recovery, TwoLoggersOfOneClassKeepTheirOwnState) {
  for (const int epochs : {1, 2}) {
    Adder model;
    Trainer trainer(logged({.max_epochs = epochs}));
    auto& first = trainer.add<Rows>();
    const auto& second = trainer.add<Rows>();
    if (epochs == 1) first.rows.resize(5);
    trainer.fit(model, ones(), {.ckpt_path = "last"});
    EXPECT_EQ(std::pair(first.rows.size(), second.rows.size()),
              std::pair(std::size_t{5} + epochs, std::size_t{0} + epochs));
  }
}

TEST_F(Recovery, StateThatFindsNoPlaceIsNamed) {
  Adder model;
  Trainer first(logged({.max_epochs = 1}));
  first.add<EMAWeightAveraging>();
  first.fit(model, ones());
  int added = 0;
  model.register_state("added", added);
  Trainer(logged({.max_epochs = 2})).fit(model, ones(), {.ckpt_path = "last"});
  EXPECT_EQ(model.value(), 8);
  EXPECT_EQ(said("has state for EMAWeightAveraging, which this run lacks"), 1);
  EXPECT_EQ(said("has nothing for \"added\""), 1);
}

TEST_F(Recovery, AKeyThatAHookRenamesIsRenamedEverywhere) {
  struct Renaming : Model<> {
    explicit Renaming(const std::string& name) : head(register_module(name, Net().fc1)) {}
    torch::Tensor training_step(const Batch& batch, Context& /*ctx*/) override {
      return head(batch.data).square().mean();
    }
    Optimizers configure_optimizers(Context& /*ctx*/) override {
      return torch::optim::SGD(parameters(), 0.1);
    }
    void on_train_epoch_end(Context& /*ctx*/) override { head->bias.set_requires_grad(false); }
    void on_load_checkpoint(Context& ctx) override {
      const Value old = ctx.checkpoint().at("state_dict");
      ctx.checkpoint()["state_dict"] =
          Value::Dict{{"new.weight", old.at("old.weight")}, {"new.bias", old.at("old.bias")}};
    }
    torch::nn::Linear head;
  };
  const auto fit = [](const std::string& name, const std::string& run, int steps) {
    Renaming model(name);
    Trainer trainer(logged({.max_steps = steps, .run_name = run}));
    trainer.add<EMAWeightAveraging>({.decay = 0.8});
    trainer.add<ModelPruning>({.amount = 0.2, .parameter_names = {"weight"}});
    trainer.fit(model, loader_of(16), {.ckpt_path = "last"});
    return flat_weights(model);
  };
  fit("old", "parts", 6);
  EXPECT_TRUE(fit("new", "parts", 11).equal(fit("new", "whole", 11)));
}

TEST_F(Recovery, AnExceptionAnywhereInAStepLosesAndRepeatsNothing) {
  using Place = Hook LambdaCallbackOptions::*;
  using Options = LambdaCallbackOptions;
  const auto noise = stream_loader([](StreamPosition& at) {
    return at.batch_idx < 8 ? std::optional(torch::rand({2}, at.generator)) : std::nullopt;
  });
  const auto fit = [&](int ranks, Place place, int rank, int batch) {
    seed_everything(0);
    Adder model;
    model.step = [&](const torch::Tensor& x, Context&) { return model.loss(x + torch::rand({})); };
    Trainer trainer(quiet({.accumulate_grad_batches = 3, .devices = ranks, .max_epochs = 1}));
    trainer.add<OnExceptionCheckpoint>();
    Options hooks;
    hooks.*
        place = [&](Context& ctx) { require(ctx.rank() != rank || ctx.batch_idx() != batch, "all is well"); };
    trainer.add<LambdaCallback>(hooks);
    const FitResult result = trainer.fit(model, noise, {.ckpt_path = "last"});
    return std::tuple(model.value(), result.global_step, result.metrics.at("x"));
  };
  const std::vector<std::pair<Place, int>> cases = {
      {&Options::on_train_batch_start, 4},     {&Options::on_after_backward, 4},
      {&Options::on_after_backward, 5},        {&Options::on_before_optimizer_step, 5},
      {&Options::on_after_optimizer_step, 5},  {&Options::on_train_batch_end, 4},
      {&Options::on_before_optimizer_step, 7}, {&Options::on_after_optimizer_step, 7}};
  for (const auto& [ranks, rank] : {std::pair(1, 0), {2, 0}, {2, 1}}) {
    fs::remove_all("runs");
    const auto whole = fit(ranks, &Options::setup, -1, 0);
    for (int number = 0; const auto& [place, batch] : cases) {
      SCOPED_TRACE(detail::concat("case ", number++, " on rank ", rank, " of ", ranks));
      fs::remove_all("runs");
      EXPECT_ERROR("all is well", fit(ranks, place, rank, batch));
      EXPECT_EQ(files_in("runs/version_0/checkpoints"), Names{"on_exception.ckpt"});
      EXPECT_EQ(fit(ranks, place, -1, 0), whole);
    }
  }
}

TEST_F(Recovery, AnExceptionAfterAnR2WasLoggedCountsNoSampleTwice) {
  const auto fit = [](const TrainerOptions& options, double offset, int failing_batch) {
    Adder model;
    model.step = [&](const torch::Tensor& x, Context& ctx) {
      ctx.log("r2", r2_score(x + 1, x));
      return model.loss(x);
    };
    Trainer trainer(quiet(options));
    trainer.add<OnExceptionCheckpoint>();
    trainer.add<LambdaCallback>({.on_before_optimizer_step = [&](Context& ctx) {
      require(ctx.batch_idx() != failing_batch, "all is well");
    }});
    const auto data = tensor_loader(torch::arange(24, torch::kDouble) + offset, {.batch_size = 2});
    return trainer.fit(model, data, {.ckpt_path = "last"}).metrics.at("r2");
  };
  for (const auto& [ranks, accumulate] : {std::pair(1, 1), {1, 2}, {2, 1}}) {
    const TrainerOptions options{.accumulate_grad_batches = accumulate, .devices = ranks, .max_epochs = 1};
    for (const double offset : {0.0, 1e9}) {  // Far from 0, plain sums of squares lose the variance.
      SCOPED_TRACE(detail::concat(ranks, " ranks, ", accumulate, " batches to a step, offset ", offset));
      fs::remove_all("runs");
      const double whole = fit(options, offset, -1);
      EXPECT_NEAR(whole, 1 - (24.0 / 1150), 1e-9);
      fs::remove_all("runs");
      EXPECT_ERROR("all is well", fit(options, offset, 3));
      EXPECT_EQ(files_in("runs/version_0/checkpoints"), Names{"on_exception.ckpt"});
      EXPECT_EQ(fit(options, offset, -1), whole);
    }
  }
}

TEST_F(Recovery, ASaveThatAKillCutIsFinishedOrClearedAway) {
  const auto fit = [](int epochs) {
    Adder model;
    Trainer trainer(logged({.max_epochs = epochs}));
    trainer.add<ModelCheckpoint>({.dirpath = "elsewhere", .save_last = true});
    return trainer.fit(model, ones(), {.ckpt_path = "last"}).log_dir;
  };
  const fs::path folder = fit(2);
  // As a kill between the two renames of the last save leaves it, with other files begun.
  const std::string index = read_text(folder / "checkpoints.index");
  write_text(folder / "checkpoints.index", index.substr(0, index.rfind("done")));
  fs::rename("elsewhere/last.ckpt", "elsewhere/.last.ckpt.tmp");
  write_text("elsewhere/.epoch=9.ckpt.tmp", "half");
  write_text(folder / ".metrics.svg.tmp", "half");
  write_text("elsewhere/.mine.tmp", "");
  fit(2);
  EXPECT_EQ(files_in("elsewhere"), (Names{".mine.tmp", "epoch=1-step=8.ckpt", "last.ckpt"}));
  EXPECT_FALSE(fs::exists(folder / ".metrics.svg.tmp"));
  EXPECT_EQ(said("last.ckpt\", at step 8"), 1);
}

TEST_F(Recovery, KeepingEveryFileMakesNoneLargerAndAResumeKnowsThemAll) {
  for (const int epochs : {30, 60}) {
    Adder model;
    Trainer trainer(logged({.devices = 2, .logger = false, .max_epochs = epochs}));
    const auto& saver =
        trainer.add<ModelCheckpoint>({.filename = "{step}", .monitor = minimize("score"), .save_top_k = -1});
    const FitResult fit = trainer.fit(model, ones(2), ones(2), {.ckpt_path = "last"});
    ASSERT_EQ(saver.best_k_models().size(), epochs);
    EXPECT_EQ(saver.best_k_models().at(fit.log_dir / "checkpoints/step=7.ckpt"), 9);
    EXPECT_EQ(saver.best_model_path().filename(), "step=4.ckpt");
  }
  const auto size_of = [](const char* name) {
    return fs::file_size(fs::path("runs/version_0/checkpoints") / name);
  };
  EXPECT_LT(size_of("step=60.ckpt"), size_of("step=2.ckpt") + 256);
}

}  // namespace
}  // namespace fulmen::testing
