#include <cfenv>
#include <csignal>
#include <random>

#include <fulmen/checkpoint/weights.h>

#include "frontends/c/calls.h"

namespace fulmen::testing {
namespace {

using CApi = Sandbox;

/// The same numbers in other memory: with gaps, transposed, or a few bytes off.
torch::Tensor laid_out(const torch::Tensor& values, std::mt19937& dice) {
  const std::int64_t rows = values.size(0);
  const std::int64_t columns = values.size(1);
  const auto offset = static_cast<std::int64_t>(dice() % 16);
  const std::vector<std::vector<std::int64_t>> strides = {
      {columns, 1}, {columns + 3, 1}, {1, rows}, {2 * columns, 2}};
  return torch::zeros({(4 * values.numel()) + 16})
      .as_strided(values.sizes(), strides[dice() % strides.size()], offset)
      .copy_(values);
}

TEST_F(CApi, AnyLayoutOfTheArraysGivesTheSameBits) {
  const auto train = [](std::uint32_t seed) {
    std::mt19937 dice(seed);
    const Handle handle = create(block_config());
    for (int round = 0; round < 12; ++round) {
      must(step(handle, {laid_out(waves(5 + round, 4), dice)}, {laid_out(waves(5 + round, 8), dice)}));
    }
    const torch::Tensor guess = laid_out(torch::zeros({3, 8}), dice);
    must(predict(handle, {laid_out(waves(3, 4), dice)}, {guess}));
    EXPECT_TRUE(guess.all().item<bool>());
    return Value(Value::List{weights_of(handle), guess});
  };
  const Value first = train(0);
  for (std::uint32_t seed = 1; seed < 10; ++seed) EXPECT_EQ(train(seed), first) << seed;
}

TEST_F(CApi, AStepWhoseLossOverflowsIsRefusedAndTheFitGoesOn) {
  const Handle plain = create(block_config());
  const Handle handle = create(block_config());
  const torch::Tensor x = waves(5, 4);
  for (const double target : {1e39, -1e30}) {  // Neither has a square in float32.
    for (const Handle* each : {&plain, &handle}) must(step(*each, {x}, {waves(5, 8)}));
    EXPECT_EQ(step(handle, {x}, {torch::full({5, 8}, target, torch::kDouble)}), FULMEN_REFUSED) << target;
  }
  EXPECT_EQ(weights_of(handle), weights_of(plain));
}

TEST_F(CApi, ABadCallIsRefusedAndChangesNothing) {
  for (const std::string more : {"", "replay: {capacity: 20, batch_size: 6}"}) {
    const Handle plain = create(block_config() + more);
    const Handle handle = create(block_config() + more);
    const torch::Tensor x = waves(5, 4);
    const torch::Tensor y = waves(5, 8);
    const auto refused = [](int status, const std::string& part) {
      EXPECT_EQ(status, FULMEN_REFUSED) << part;
      EXPECT_TRUE(contains(fulmen_last_error(), part));
    };
    const auto step_with = [&](const std::function<void(fulmen_array&)>& change) {
      fulmen_array input = described({x}).front();
      change(input);
      return fulmen_step(handle.get(), &input, 1, described({y}).data(), 1, nullptr);
    };
    const std::array<std::int64_t, 2> negative = {5, -4};
    const std::array<std::int64_t, 2> huge = {INT64_MIN, 1};
    double value = 0;
    for (int round = 0; round < 2; ++round) {
      refused(step(handle, {waves(5, 3)}, {y}), ", 3]");
      refused(step(handle, {x}, {waves(5, 7)}), "for a target of float32[");
      refused(step(handle, {x}, {waves(4, 8)}),
              more.empty() ? "for a target of float32[4, 8]" : "must count the same samples");
      refused(step(handle, {x, x}, {y}), "2");
      refused(step(handle, {x}, {}), "0 targets");
      refused(step(handle, {x}, {y, y}), "2 targets for the model's 1 output");
      refused(step(handle, {x}, {y.log()}), "has a NaN");
      refused(predict(handle, {waves(0, 4)}, {y.clone()}), "has no samples");
      refused(validate(handle, {x}, {waves(5, 7)}), "for a target of float32[5, 7]");
      refused(predict(handle, {x}, {torch::zeros({8, 5})}), "give it that shape");
      refused(predict(handle, {x}, {torch::zeros({5, 8}, at::kInt)}), "int32 cannot hold");
      refused(predict(handle, {x}, {torch::zeros({8}).expand({5, 8})}), "a stride of 0");
      refused(predict(handle, {x}, {y.clone(), y.clone()}), "the model gives 1");
      refused(step_with([](fulmen_array& a) { a.type = 0; }), "the input has the type 0");
      refused(step_with([](fulmen_array& a) { a.data = nullptr; }), "its data is null");
      refused(step_with([](fulmen_array& a) { a.shape = nullptr; }), "a null shape");
      refused(step_with([](fulmen_array& a) { a.dimensions = -1; }), "-1 dimensions");
      refused(step_with([&](fulmen_array& a) { a.shape = negative.data(); }), "[5, -4]");
      refused(step_with([&](fulmen_array& a) { a.strides = huge.data(); }), "count it in elements");
      refused(fulmen_step(handle.get(), nullptr, 1, nullptr, 0, nullptr), "inputs is null");
      refused(fulmen_metric(handle.get(), "los", &value), "nothing logged \"los\"");
      refused(fulmen_log(handle.get(), "", 1), "the name is empty");
      refused(fulmen_save(handle.get(), "."), "it is a folder");
      refused(step(nullptr, {x}, {y}), "the handle is null");
      must(step(handle, {x}, {y}));
      must(step(plain, {x}, {y}));
    }
    EXPECT_EQ(weights_of(handle), weights_of(plain));
    must(fulmen_finish(handle.get()));
    EXPECT_TRUE(contains(outcome(step(handle, {x}, {y})), "2 step: the fit is finished"));
    EXPECT_EQ(fulmen_finish(handle.get()), FULMEN_ENDED);
    must(fulmen_metric(handle.get(), "train_loss", &value));
    EXPECT_GT(value, 0);
  }
}

TEST_F(CApi, ABadConfigIsNamed) {
  EXPECT_ERROR("did you mean \"optimizer.lr\"", create(block_config() + "optimizer.lrr: 1"));
  EXPECT_ERROR("the solver gives the data", create(block_config() + "data: {train: x.npz}"));
  EXPECT_ERROR("capacity is -1", create(block_config() + "replay.capacity: -1"));
  EXPECT_ERROR("there is no model", create(quiet_config()));
  EXPECT_ERROR("use ddp", create(block_config() + "trainer.strategy: ddp_spawn"));
  auto* made = reinterpret_cast<fulmen_trainer*>(this);
  EXPECT_TRUE(
      contains(outcome(fulmen_create(&made, "none.yaml", nullptr, nullptr)), "\"none.yaml\": No such file"));
  EXPECT_EQ(made, nullptr);
  EXPECT_TRUE(contains(outcome(fulmen_create(&made, nullptr, nullptr, nullptr)), "path is null"));
}

TEST_F(CApi, ResumesWithItsReplayBufferAndTheSolversMemory) {
  const std::string config = block_config() + "ckpt_path: last\nreplay: {capacity: 11, batch_size: 4}\n" +
                             "callbacks.ModelCheckpoint: {every_n_train_steps: 3, background: false}\n";
  const auto run = [&](const std::string& name, std::int64_t until) {
    const Handle handle = create(config + "trainer.run_name: " + name);
    const torch::Tensor field = waves(2, 6).to(at::kDouble).slice(1, 1, 5);
    must(fulmen_register_state(handle.get(), "field", described({field}).data()));
    for (std::int64_t done = 0; must(fulmen_global_step(handle.get(), &done)), done < until;) {
      field.mul_(3).sin_();
      must(done % 4 == 3 ? step(handle, {}, {}) : step(handle, {field}, {field.repeat({1, 2})}));
    }
    return until < 20 ? Value() : Value::List{weights_of(handle), field};
  };
  run("broken", 5);
  run("broken", 14);
  EXPECT_EQ(run("broken", 20), run("whole", 20));

  const Handle handle = create(config + "trainer.run_name: whole");
  const torch::Tensor other = torch::zeros({3});
  const auto add = [&](const char* name) {
    return outcome(fulmen_register_state(handle.get(), name, described({other}).data()));
  };
  EXPECT_TRUE(contains(add("field"), "is float32[3], and the checkpoint has float64[2, 4]"));
  ::testing::internal::CaptureStderr();  // The shared library has no sink.
  EXPECT_EQ(add("other"), "0");
  const torch::Tensor moved = torch::ones({2});
  must(fulmen_register_state(handle.get(), "other", described({moved}).data()));
  must(step(handle, {}, {}));
  const std::string warnings = ::testing::internal::GetCapturedStderr();
  EXPECT_TRUE(contains(warnings, "nothing for the state \"other\""));
  EXPECT_TRUE(contains(warnings, "\"field\", which the solver has not registered"));
  EXPECT_TRUE(contains(add("late"), "before the first step"));
  must(fulmen_save(handle.get(), "moved.ckpt"));
  const Value rank = read_checkpoint("moved.ckpt").at("fulmen").at("resume").at("ranks").as_list().front();
  EXPECT_EQ(rank.at("state").at("SolverState").at("blocks").at("other"), Value(moved));
}

TEST_F(CApi, ValidationsRankCheckpointsAndStopTheFit) {
  const Handle handle =
      create(block_config() + "model.stay_in_eval: true\noptimizer: {name: SGD, lr: 0.05}\n" +
             "callbacks.EarlyStopping: {monitor: minimize(val_loss), patience: 2}\n" +
             "callbacks.ModelCheckpoint: {monitor: minimize(val_loss), filename: '{step}'}");
  std::vector<double> losses;
  for (int stop = 0; must(fulmen_should_stop(handle.get(), &stop)), stop == 0 && losses.size() < 9;) {
    must(step(handle, {waves(5, 4)}, {torch::ones({5, 8}) * 9}));
    must(validate(handle, {waves(5, 4)}, {torch::ones({5, 8}) * -9}, &losses.emplace_back()));
  }
  must(fulmen_finish(handle.get()));
  EXPECT_EQ(losses.size(), 3);
  EXPECT_LT(losses.front(), losses.back());
  EXPECT_EQ(files_in("runs/version_0/checkpoints"), (std::set<std::string>{"last.ckpt", "step=1.ckpt"}));
}

TEST_F(CApi, ALaterProgramPredictsWithTheFinalWeightsAndWritesNothing) {
  const std::string config = block_config() + "ckpt_path: last\ncallbacks.EMAWeightAveraging.decay: 0.5\n";
  EXPECT_ERROR("there is no checkpoint", create(config + "predict_only: true"));
  EXPECT_ERROR("needs a ckpt_path",
               create(block_config() + "predict_only: true\ntrainer.run_name: version_0"));
  EXPECT_ERROR("needs a ckpt_path", create(quiet_config() + "predict_only: true\nmodel.mlp: [4]"));
  const torch::Tensor then = torch::zeros({3, 8});
  const torch::Tensor now = torch::zeros({3, 8});
  const Handle trained = create(config + "optimizer: {name: SGD, lr: 0.1}\nreplay.batch_size: 3");
  for (int round = 0; round < 4; ++round) {
    if (round == 2) must(validate(trained, {waves(5, 4)}, {waves(5, 8)}));
    must(step(trained, {waves(1, 4, round)}, {waves(1, 8)}));
  }
  must(predict(trained, {waves(3, 4)}, {then}));
  must(fulmen_finish(trained.get()));
  const std::string saved = read_text("runs/version_0/checkpoints/last.ckpt");

  const Handle user = create(config + "predict_only: true\ncallbacks.ModelCheckpoint.save_last: true");
  must(predict(user, {waves(3, 4)}, {now}));
  EXPECT_TRUE(now.equal(then));
  EXPECT_EQ(step(user, {waves(3, 4)}, {now}), FULMEN_REFUSED);
  must(fulmen_finish(user.get()));
  EXPECT_TRUE(read_text("runs/version_0/checkpoints/last.ckpt") == saved);
  EXPECT_EQ(files_in("runs"), std::set<std::string>{"version_0"});
}

TEST_F(CApi, LeavesTheProcessAsItFoundIt) {
  const auto surroundings = [] {
    struct sigaction action{};
    sigaction(SIGTERM, nullptr, &action);
    return Value(Value::List{action.sa_handler == SIG_DFL, at::get_num_threads(), fegetexcept(),
                             at::detail::getDefaultCPUGenerator().get_state()});
  };
  const torch::Tensor x = waves(5, 4);
  const torch::Tensor y = torch::full({5, 8}, 3e38);  // Its square overflows.
  // NOLINTBEGIN(*-rand,*-random-generator-seed): a solver in C uses these.
  std::srand(5);
  const int next = std::rand();
  std::srand(5);
  feenableexcept(FE_OVERFLOW | FE_INVALID);
  const Value before = surroundings();
  const Handle handle = create(block_config());
  EXPECT_EQ(step(handle, {x}, {y}), FULMEN_REFUSED);
  const Value during = surroundings();
  fedisableexcept(FE_ALL_EXCEPT);
  EXPECT_EQ(during, before);
  EXPECT_EQ(std::rand(), next);
  // NOLINTEND(*-rand,*-random-generator-seed)

  const Handle asks = create(block_config() + "trainer.handle_signals: true");
  EXPECT_FALSE(surroundings().as_list().front().as_bool());
}

const void* seen_address = nullptr;

struct Sums : Model<c::Batch> {
  struct Options {
    bool spoils = false;
    double start = 0;
    FULMEN_FIELDS(spoils, start)
  };
  explicit Sums(const Options& options)
      : spoils(options.spoils), w(register_parameter("w", torch::full({}, options.start))) {}

  torch::Tensor training_step(const Batch& batch, Context& /*ctx*/) override {
    seen_address = batch.inputs.at(0).data_ptr();
    if (spoils) batch.inputs[0].add_(1);
    return ((w * batch.inputs[0] + batch.inputs.at(1)) * batch.targets.at(0) * batch.targets.at(1)).mean();
  }
  void predict_step(const Batch& batch, Context& ctx) override {
    ctx.collect("output", w * batch.inputs.at(0));
    ctx.collect("output_1", batch.inputs.at(1) + 1);
  }
  Optimizers configure_optimizers(Context& /*ctx*/) override { return torch::optim::SGD(parameters(), 1); }

  bool spoils;
  torch::Tensor w;
};

TEST_F(CApi, TrainsAModelOfOnesOwnOnTheSolversMemory) {
  const Handle handle = create(quiet_config() + "model.start: 5", c::model<Sums>());
  const torch::Tensor x = torch::tensor({1.F, 2.F, 3.F});
  const torch::Tensor ones = torch::ones({3}, at::kLong);
  double loss = 0;
  must(step(handle, {x, ones}, {ones, ones}, &loss));
  EXPECT_EQ(seen_address, x.data_ptr());
  EXPECT_EQ(loss, 11);

  const Tensors outputs = {torch::zeros({3}, at::kDouble), torch::zeros({3}, at::kInt)};
  std::vector<fulmen_array> backwards = described(outputs);
  const std::int64_t minus_one = -1;
  backwards[0].data = outputs[0][2].data_ptr();
  backwards[0].strides = &minus_one;
  must(fulmen_predict(handle.get(), described({x, ones}).data(), 2, backwards.data(), 2));
  EXPECT_TRUE(outputs[0].allclose(torch::tensor({9., 6., 3.}, at::kDouble)));
  EXPECT_TRUE(outputs[1].eq(2).all().item<bool>());

  EXPECT_TRUE(
      contains(outcome(validate(handle, {x}, {ones})), "1 validate: the model has no validation_step"));
  EXPECT_EQ(step(handle, {x}, {ones}), FULMEN_ENDED);
  EXPECT_TRUE(contains(outcome(step(handle, {x, ones}, {ones, ones})), "the fit has failed earlier"));
}

// Only some processors and builds of MKL show the difference in the bits.
TEST_F(CApi, AModelSeesAlignedMemoryWhereverAnArrayStarts) {
  const Handle handle = create(quiet_config(), c::model<Sums>());
  for (std::int64_t offset = 0; offset < 16; ++offset) {
    const torch::Tensor x = torch::ones({20}).narrow(0, offset, 3);
    must(step(handle, {x, x}, {x, x}));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(seen_address) % 64, 0) << offset;
  }
}

TEST_F(CApi, AModelThatWritesToItsBatchIsNamedAndThenGetsACopy) {
  const Handle handle = create(quiet_config() + "model.spoils: true", c::model<Sums>());
  const torch::Tensor x = torch::zeros({3});
  for (int round = 0; round < 3; ++round) must(step(handle, {x, x.clone()}, {x.clone(), x.clone()}));
  EXPECT_EQ(x[0].item<float>(), 1);
  EXPECT_EQ(said("has written to its batch"), 1);
}

}  // namespace
}  // namespace fulmen::testing
