#include <csignal>
#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/checkpoint/weights.h>

#include "reference/replay.h"

namespace fulmen::testing {
namespace {

TEST_F(Reference, MetricsMatchTorchmetricsOnAnyNumberOfRanks) {
  const StateDict expected = read_state_dict(data_file("reference/toolbox.safetensors"));
  using Inputs = std::map<std::string, torch::Tensor>;
  struct Measurer : Model<Inputs> {
    void test_step(const Inputs& in, Context& ctx) override {
      for (const std::string task : {"multiclass", "binary"}) {
        const torch::Tensor& scores = in.at(task + "_scores");
        const torch::Tensor& target = in.at(task + "_target");
        ctx.log(task + "/accuracy", accuracy(scores, target));
        ctx.log(task + "/confusion_matrix", confusion_matrix(scores, target));
        ctx.log(task + "/auroc", auroc(scores, target));
        for (const auto& [name, average] : std::map<std::string, Average>{
                 {"macro", Average::macro}, {"micro", Average::micro}, {"weighted", Average::weighted}}) {
          ctx.log(detail::concat(task, "/precision_", name), precision(scores, target, {.average = average}));
          ctx.log(detail::concat(task, "/recall_", name), recall(scores, target, {.average = average}));
          ctx.log(detail::concat(task, "/f1_", name), f1_score(scores, target, {.average = average}));
        }
      }
      ctx.log("multiclass/top_2",
              accuracy(in.at("multiclass_scores"), in.at("multiclass_target"), {.top_k = 2}));
      ctx.log("mae", mean_absolute_error(in.at("prediction"), in.at("truth")));
      ctx.log("rmse", root_mean_squared_error(in.at("prediction"), in.at("truth")));
      ctx.log("r2", r2_score(in.at("prediction"), in.at("truth")));
    }
  };
  Inputs inputs;
  for (const auto& item : expected) {
    if (item.key().starts_with("input/")) inputs[item.key().substr(6)] = item.value();
  }
  for (const auto& [ranks, batch_size] : {std::pair(1, 7), std::pair(3, 5), std::pair(3, 60)}) {
    Measurer model;
    const EvalResult result =
        Trainer(quiet({.devices = ranks})).test(model, tensor_loader(inputs, {.batch_size = batch_size}));
    EXPECT_EQ(result.metrics.size(), 26);
    EXPECT_EQ(result.outputs.size(), 2);
    for (const auto& [name, value] : result.metrics) {
      EXPECT_NEAR(value, expected["metric/" + name].item<double>(), 1e-6) << name;
    }
    for (const auto& [name, value] : result.outputs) {
      EXPECT_TRUE(value.equal(expected["metric/" + name])) << name;
    }
  }
}

TEST_F(Reference, AveragingAndMixedPrecisionMatchLightning) {
  const std::map<std::string, std::function<void(Trainer&)>> cases = {
      {"equal", [](Trainer& trainer) { trainer.add<WeightAveraging>(); }},
      {"ema", [](Trainer& trainer) { trainer.add<EMAWeightAveraging>({.decay = 0.8}); }},
      {"ema_sparse",
       [](Trainer& trainer) {
         trainer.add<EMAWeightAveraging>(
             {.decay = 0.5, .update_every_n_steps = 2, .update_starting_at_step = 3});
       }},
      {"swa",
       [](Trainer& trainer) {
         trainer.add<StochasticWeightAveraging>({.annealing_epochs = 0, .swa_epoch_start = 0, .swa_lr = 0.1});
       }},
      {"bf16_mixed", [](Trainer&) {}}};
  for (const auto& [name, add] : cases) {
    SCOPED_TRACE(name);
    Mlp model("toolbox");
    model.optimizers = [&](Context&) { return torch::optim::SGD(model.parameters(), 0.1); };
    const bool mixed = name == "bf16_mixed";
    Trainer trainer(quiet({.max_epochs = 4, .precision = mixed ? Precision::bf16_mixed : Precision::fp32}));
    add(trainer);
    const FitResult fit = trainer.fit(model, model.loader(12), model.loader(24));
    // CPUs differ in how they round bfloat16 products.
    model.expect_final(name, mixed ? 2e-4 : 1e-5);
    // Lightning scores an average of epochs before it adds the last. Here the score is that of the result.
    const torch::Tensor score = name == "swa" ? model.loss({model.tensors["data/x"], model.tensors["data/y"]})
                                              : model.tensors["val_loss/" + name];
    EXPECT_NEAR(fit.metrics.at("val_loss"), score.item<double>(), mixed ? 2e-4 : 1e-5);
  }
}

/// The shell of `srun --pty`: a task that has a terminal, which the recorded variables cannot give.
class PtyTask {
 public:
  PtyTask() : pid_(forkpty(&terminal_, nullptr, nullptr, nullptr)) {
    char ready = 0;
    if (pid_ == 0) _exit(write(STDOUT_FILENO, "$", 1) == 1 ? pause() : 1);
    require(pid_ > 0 && read(terminal_, &ready, 1) == 1, "a process with a terminal");
    setenv("SLURM_TASK_PID", std::to_string(pid_).c_str(), 1);
  }
  PtyTask(const PtyTask&) = delete;
  PtyTask& operator=(const PtyTask&) = delete;
  ~PtyTask() {
    unsetenv("SLURM_TASK_PID");
    kill(pid_, SIGKILL);
    waitpid(pid_, nullptr, 0);
    close(terminal_);
  }

 private:
  int terminal_ = -1;
  pid_t pid_;
};

TEST_F(Reference, LaunchersEnvironments) {
  const Json cases = Json::parse(std::ifstream(data_file("launchers.json")));
  ASSERT_EQ(cases.size(), 35);
  for (const Json& one : cases) {
    EXPECT_FALSE(one.at("tasks").empty()) << one["name"];
    for (std::size_t task = 0; task < one["tasks"].size(); ++task) {
      SCOPED_TRACE(one["name"].dump());
      for (const auto& [name, value] : one["tasks"][task].items()) {
        setenv(name.c_str(), value.get<std::string>().c_str(), 1);
      }
      std::optional<PtyTask> shell;
      if (one["tasks"][task].contains("SLURM_PTY_PORT")) shell.emplace();
      const Json& expected = one["expected"];
      const Trainer trainer(quiet({}));
      if (expected.is_string()) {
        EXPECT_EQ(trainer.world_size(), 1);
        EXPECT_EQ(Trainer({.devices = 3}).world_size(), 3);
      } else {
        EXPECT_EQ(expected["world_size"], trainer.world_size());
        EXPECT_EQ(expected["rank"][task], trainer.rank());
        EXPECT_EQ(expected["local_rank"][task], trainer.local_rank());
        EXPECT_EQ(expected["node_rank"][task], trainer.node_rank());
        EXPECT_ERROR("the options ask for devices = 5", Trainer({.devices = 5}));
      }
      for (const auto& entry : one["tasks"][task].items()) unsetenv(entry.key().c_str());
    }
  }
}

}  // namespace
}  // namespace fulmen::testing
