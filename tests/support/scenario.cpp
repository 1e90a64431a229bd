// The program that the process tests start, signal and kill: a small fit with every kind of state, and a
// fault on demand. Each rank reports through lines that start with a word in capitals.
#include <csignal>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>
#include <unistd.h>

#include <fulmen/cli/cli.h>

#include "compute/device_checks/rigs.h"

namespace {

using fulmen::Context;
using fulmen::detail::concat;
using Example = torch::data::Example<>;

void say(const std::string& line) {
  std::cout << line + "\n" << std::flush;
}

std::size_t digest(const torch::nn::Module& module) {
  std::string bytes;
  for (const auto& item : fulmen::state_dict(module)) {
    bytes.append(static_cast<const char*>(item->cpu().const_data_ptr()), item->nbytes());
  }
  return std::hash<std::string>()(bytes);
}

struct Fault {
  std::string hook = {};
  std::string kind = {};
  /// If it is set, the fault happens only while this file does not exist, and creates it.
  std::filesystem::path once = {};
  int rank = 0;
  std::int64_t step = 0;
  FULMEN_FIELDS(hook, kind, once, rank, step)

  void strike(Context* ctx) const {
    if (!once.empty() && std::filesystem::exists(once)) return;
    if (!once.empty()) std::ofstream(once) << "struck";
    say(concat("FAULT ", kind));
    if (kind == "throw") throw std::runtime_error("the simulator blew up");
    if (kind == "abort") std::abort();
    if (kind == "exit") std::exit(0);
    if (kind == "barrier") ctx->barrier("alone");
    if (kind == "save") ctx->save_checkpoint("alone.ckpt");
    if (kind == "fork" && fork() == 0) {  // Like a worker of a library, which outlives the job.
      say("FORKED child");
      while (true) pause();
    }
    const std::map<std::string, int> signals = {
        {"kill", SIGKILL}, {"stop", SIGSTOP}, {"term", SIGTERM}, {"usr1", SIGUSR1}};
    if (signals.contains(kind)) std::raise(signals.at(kind));
  }
};

class Subject : public fulmen::Model<> {
 public:
  struct Options {
    double dropout = 0.2;
    Fault fault = {};
    double lr = 0.01;
    /// Logs these, and one of each other kind of data.
    std::vector<std::string> names = {};
    std::chrono::milliseconds pause = {};
    std::chrono::milliseconds validation_pause = {};
    std::int64_t width = 8;
    FULMEN_FIELDS(dropout, fault, lr, names, pause, validation_pause, width)
  };

  explicit Subject(Options options)  // NOLINT(*-random-generator-seed): runs must repeat.
      : options_(std::move(options)),
        fc1_(register_module("fc1", torch::nn::Linear(4, options_.width))),
        fc2_(register_module("fc2", torch::nn::Linear(options_.width, 3))) {
    save_hyperparameters(std::map<std::string, fulmen::Value>{
        {"lr", options_.lr}, {"width", options_.width}, {"note", "no: \"x\"\n"}});
    register_state("noise", noise_, {.per_rank = true});
  }

#define AT(hook) \
  void hook(Context& ctx) override { at(#hook, ctx); }
  FULMEN_DETAIL_EACH_HOOK(AT)
#undef AT

  torch::Tensor training_step(const Batch& batch, Context& ctx) override {
    at("training_step", ctx);
    std::this_thread::sleep_for(options_.pause);
    torch::Tensor value = loss(batch) * (1 + (options_.dropout * static_cast<double>(noise_() % 2)));
    ctx.log("train_loss", value, {.prog_bar = true});
    for (const std::string& name : options_.names) ctx.log(name, static_cast<double>(ctx.global_step()));
    return value;
  }

  void validation_step(const Batch& batch, Context& ctx) override {
    at("validation_step", ctx);
    std::this_thread::sleep_for(options_.validation_pause);
    ctx.log("val_loss", loss(batch), {.prog_bar = true});
  }

  void test_step(const Batch& batch, Context& ctx) override { ctx.log("test_loss", loss(batch)); }

  fulmen::Optimizers configure_optimizers(Context& /*ctx*/) override {
    return {torch::optim::Adam(parameters(), options_.lr), fulmen::StepLR({.gamma = 0.7})};
  }

  torch::Tensor loss(const Batch& batch) {
    return torch::mse_loss(fc2_(torch::dropout(fc1_(batch.data).tanh(), options_.dropout, is_training())),
                           batch.target);
  }

 private:
  void at(std::string_view hook, Context& ctx) {
    const Fault& fault = options_.fault;
    const bool guilty = ctx.rank() == fault.rank;
    if (hook == "prepare_data") say(concat("PREPARED ", ctx.node_rank()));
    if (hook == "setup" && ctx.stage() == fulmen::Stage::fit) say(concat("PID ", ctx.rank(), ' ', getpid()));
    if (hook == "setup") say(concat("PLACE ", ctx.rank(), ' ', ctx.local_rank(), ' ', ctx.node_rank()));
    if (hook == "setup" && fault.kind == "structure" && guilty) register_parameter("extra", torch::ones({2}));
    if (hook == "setup" && fault.kind == "unused") register_parameter("extra", torch::ones({2}));
    if (hook == "on_train_start") say(concat("TRAINING ", ctx.rank(), ' ', ctx.global_step()));
    if (hook == "on_train_end") say(concat("WEIGHTS ", ctx.rank(), ' ', digest(*this)));
    if (hook == "on_train_epoch_end" && !options_.names.empty()) {
      ctx.log_histogram("weights", fc1_->weight);
      ctx.log_image("picture", torch::linspace(0, 1, 3L * 160 * 160).view({3, 160, 160}));
      ctx.log_text("remark", "<b>plain</b>");
    }
    if (hook == fault.hook && guilty && ctx.global_step() >= fault.step && !std::exchange(struck_, true)) {
      fault.strike(&ctx);
    }
  }

  Options options_;
  torch::nn::Linear fc1_;
  torch::nn::Linear fc2_;
  std::minstd_rand noise_;
  bool struck_ = false;
};

class Samples : public fulmen::DataModule<> {
 public:
  struct Options {
    std::int64_t batch_size = 4;
    std::int64_t count = 48;
    /// If it is not 0, the data module says what it has drawn.
    std::int64_t noise = 0;
    bool shuffle = true;
    FULMEN_FIELDS(batch_size, count, noise, shuffle)
  };

  explicit Samples(const Options& options) : loader_(make(options)) {
    if (options.noise != 0) say(concat("DATA ", torch::rand({}).item<double>()));
  }

  fulmen::Loader<Example> train_dataloader(Context& /*ctx*/) override { return loader_; }
  fulmen::Loaders<Example> val_dataloader(Context& /*ctx*/) override { return loader_; }
  fulmen::Loaders<Example> test_dataloader(Context& /*ctx*/) override { return loader_; }

 private:
  static fulmen::Loader<Example> make(const Options& options) {
    const torch::Tensor x = torch::arange(options.count * 4, torch::kFloat).view({-1, 4}).sin();
    return fulmen::tensor_loader(
        x, x.slice(1, 1).cos(),
        {.batch_size = options.batch_size, .num_workers = 1, .shuffle = options.shuffle});
  }

  fulmen::Loader<Example> loader_;
};

/// Claims to see some GPUs, tells which it is asked for, and computes on the CPU.
struct Pretender : fulmen::Accelerator {
  explicit Pretender(int count) : Accelerator(at::kCUDA), visible(count) {}
  std::optional<std::string> why_unavailable() const override { return std::nullopt; }
  int auto_device_count() const override { return visible; }
  at::Device select_device(int index) override {
    say(concat("DEVICE ", index));
    return at::kCPU;
  }
  int visible;
};

/// Gives the stepper 2 samples on rank 0 and 3 on rank 1, and a twin of the model all 5. After each step it
/// reports how far apart the two are.
void step_beside_a_plain_loop(fulmen::Trainer& trainer, Subject& model) {
  using torch::nn::utils::parameters_to_vector;
  auto stepper = trainer.stepper(model);
  Subject twin({.dropout = 0});
  torch::nn::utils::vector_to_parameters(parameters_to_vector(model.parameters()).detach(),
                                         twin.parameters());
  torch::optim::Adam optimizer(twin.parameters(), Subject::Options().lr);
  for (int step = 0; step < 2; ++step) {
    const torch::Tensor x = (torch::arange(20, torch::kFloat).view({5, 4}) + step).sin();
    const torch::Tensor y = x.slice(1, 1).cos();
    optimizer.zero_grad();
    twin.loss({x, y}).backward();
    optimizer.step();
    stepper.step({x.split({2, 3}).at(trainer.rank()), y.split({2, 3}).at(trainer.rank())});
    const torch::Tensor gap =
        parameters_to_vector(model.parameters()) - parameters_to_vector(twin.parameters());
    say(concat("STEPPED ", stepper.global_step(), ' ', stepper.should_stop() ? "stop " : "go ",
               gap.abs().max().item<double>()));
  }
  stepper.finish();
}

/// The `words` are the strategy, the number of ranks, and the fault's hook, kind, rank and step.
int fit_on_pretend_devices(const std::vector<std::string>& words) {
  fulmen::testing::load_pretend_backend();
  fulmen::Trainer trainer(
      {.accelerator = fulmen::testing::rig_for("pretend"),
       .devices = std::stoi(words.at(1)),
       .enable_model_summary = false,
       .enable_progress_bar = false,
       .max_epochs = 3,
       .strategy = words.at(0) == "ddp" ? fulmen::Strategy::ddp : fulmen::Strategy::ddp_spawn});
  Subject model({.fault = {.hook = words.at(2),
                           .kind = words.at(3),
                           .rank = std::stoi(words.at(4)),
                           .step = std::stoi(words.at(5))}});
  Samples data({});
  trainer.fit(model, data);
  return 0;
}

/// Programs that use a Trainer in ways that no command line does.
int run_special(std::string_view name, const std::vector<std::string>& arguments) {
  if (name == "pretend") return fit_on_pretend_devices(arguments);
  fulmen::TrainerOptions options{.accelerator = "cpu",
                                 .devices = 2,
                                 .enable_model_summary = false,
                                 .enable_progress_bar = false,
                                 .max_steps = 2};
  if (name == "drawn_split" && !arguments.empty()) fulmen::seed_everything(std::stoi(arguments[0]));
  if (name == "stepper") fulmen::seed_everything(0);  // Adam magnifies the rounding of a gradient near 0.
  if (name == "rendezvous") {
    options.rendezvous = {
        .port = std::stoi(arguments.at(1)), .rank = std::stoi(arguments.at(0)), .world_size = 2};
    if (arguments.size() > 2) options.accelerator = std::make_shared<Pretender>(std::stoi(arguments[2]));
  }
  if (name == "save_after") options.shard = fulmen::Shard::optimizer;
  Subject model({.dropout = 0});
  Samples data({});
  fulmen::Trainer trainer(options);
  if (name == "before_joining" && trainer.rank() == 1) Fault{.kind = arguments.at(0)}.strike(nullptr);
  if (name == "unseeded") say(concat("BUILT ", digest(model)));
  if (name == "stepper") {
    step_beside_a_plain_loop(trainer, model);
    return 0;
  }
  if (name == "drawn_split") {
    const torch::Tensor x = torch::arange(400, torch::kFloat).view({-1, 4}).sin();
    const torch::Tensor part = x.index_select(0, torch::randperm(100).slice(0, 0, 80));
    trainer.fit(model, fulmen::tensor_loader(part, part.slice(1, 1)));
    return 0;
  }
  trainer.fit(model, data);
  if (name == "leaver" && trainer.rank() == std::stoi(arguments.at(0))) return 0;
  if (name == "save_after") {
    trainer.save_checkpoint("after.ckpt");
    options.max_steps = 5;
    fulmen::Trainer(options).fit(model, data,
                                 {.ckpt_path = "runs/version_0/checkpoints/epoch=0-step=2.ckpt"});
    fulmen::Trainer(options).fit(model, data, {.ckpt_path = "after.ckpt"});
    return 0;
  }
  if (name == "late_failure") return trainer.rank() * 3;
  if (name == "unseeded") say(concat("DRAWN ", torch::rand({}).item<double>()));
  if (name == "recover") {
    Subject faulty({.fault = {.hook = "on_after_backward", .kind = "throw", .rank = 1}});
    try {
      trainer.fit(faulty, data);
    } catch (const std::exception& error) {
      say(concat("CAUGHT ", error.what()));
    }
  }
  const auto held = [] {
    const auto count = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    return concat(count("/proc/self/fd"), ' ', count("/proc/self/task"));
  };
  for (int i = 0; i < (name == "refit" ? 100 : 1); ++i) {
    fulmen::Trainer(options).fit(model, data);
    if (i % 99 != 0) continue;
    std::this_thread::sleep_for(
        std::chrono::milliseconds(100));  // A thread is listed for a moment after it is joined.
    say(concat("HELD ", trainer.rank(), ' ', held()));
  }
  return 0;
}

/// The arguments are the strategy and the rank that throws. Nothing catches that.
void fit_without_a_catch(std::string_view strategy, int rank) {
  Subject model({.fault = {.hook = "training_step", .kind = "throw", .rank = rank}});
  Samples data({});
  fulmen::Trainer({.accelerator = "cpu",
                   .devices = 2,
                   .max_epochs = 1,
                   .strategy = strategy == "ddp" ? fulmen::Strategy::ddp : fulmen::Strategy::ddp_spawn})
      .fit(model, data);
}

int run_scenario(int argc, char** argv) try {
  if (argc > 2 && std::string_view(argv[1]) == "special") {
    return run_special(argv[2], {argv + 3, argv + argc});
  }
  const auto report = [](const fulmen::cli::Results& results) {
    if (!results.fit || !results.fit->best || !results.evaluation) return;
    say(concat("RESULT ", results.fit->global_step, ' ', std::setprecision(17), results.fit->best->score, ' ',
               results.evaluation->metrics.at("test_loss")));
  };
  return fulmen::cli::run<Subject, Samples>(
      argc, argv,
      {.default_commands = {fulmen::Stage::fit, fulmen::Stage::test},
       .defaults = "{seed: 1, callbacks: {ModelCheckpoint: {monitor: minimize(val_loss)}},"
                   " trainer: {accelerator: cpu, enable_model_summary: false, enable_progress_bar: false,"
                   " log_every_n_steps: 1, max_epochs: 3}}",
       .report = report});
} catch (const std::exception& error) {
  std::cerr << "scenario: " << error.what() << '\n';
  return 1;
}

}  // namespace

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): that is a scenario.
  if (const char* folder = std::getenv("SCENARIO_ENTERS")) std::filesystem::current_path(folder);
  if (argc != 4 || std::string_view(argv[1]) != "uncaught") return run_scenario(argc, argv);
  fit_without_a_catch(argv[2], std::stoi(argv[3]));
}
