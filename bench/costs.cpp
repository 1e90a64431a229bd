// What the Trainer itself costs: in a step, between epochs, at a checkpoint, and as the work grows.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>

#include <fulmen/fulmen.h>

namespace {

using Clock = std::chrono::steady_clock;
using fulmen::Context;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

template <class Measure>
double median_of(int count, const Measure& measure) {
  std::vector<double> values(static_cast<std::size_t>(count));
  std::ranges::generate(values, measure);
  std::ranges::sort(values);
  return values[values.size() / 2];
}

/// The most that the process has held since the last call.
double peak_mb() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  double kb = 0;
  status >> kb;
  std::ofstream("/proc/self/clear_refs") << 5;
  return kb * 1024 / 1e6;
}

struct Work {
  int epochs = 1;
  int metrics = 1;
  int samples = 2000;
  int tensors = 1;
};

/// Next to no arithmetic, so that what is left is overhead.
struct Idle : fulmen::Model<torch::Tensor> {
  explicit Idle(const Work& work) {
    for (int i = 0; i < work.tensors; ++i) {
      weights.push_back(register_parameter("w" + std::to_string(i), torch::ones({1})));
    }
    for (int i = 0; i < work.metrics; ++i) names.push_back("metric" + std::to_string(i));
  }
  torch::Tensor loss(const Batch& batch) const { return (torch::cat(weights) * batch).sum(); }
  torch::Tensor training_step(const Batch& batch, Context& ctx) override {
    torch::Tensor value = loss(batch);
    for (const std::string& name : names) ctx.log(name, value);
    return value;
  }
  fulmen::Optimizers configure_optimizers(Context& /*ctx*/) override {
    return torch::optim::SGD(weights, 0.1);
  }

  std::vector<torch::Tensor> weights;
  std::vector<std::string> names;
};

/// The seconds of training, with the default loggers and the bar on, and nothing saved.
double fit(const Work& work, const std::function<void(Context&)>& after_batch = {}) {
  Idle model(work);
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .enable_checkpointing = false,
                           .enable_model_summary = false,
                           .max_epochs = work.epochs});
  Clock::time_point start;
  double seconds = 0;
  trainer.add<fulmen::LambdaCallback>({.on_train_batch_end = after_batch,
                                       .on_train_end = [&](Context&) { seconds = seconds_since(start); },
                                       .on_train_start = [&](Context&) { start = Clock::now(); }});
  trainer.fit(model, fulmen::tensor_loader(torch::ones({work.samples}), {.shuffle = true}));
  return seconds;
}

/// The seconds of a whole fit, with the default loggers and the bar on, that logs a new name in each row.
double new_names(int rows) {
  Idle model({.metrics = 0});
  fulmen::Trainer trainer(
      {.accelerator = "cpu", .enable_model_summary = false, .log_every_n_steps = 1, .max_epochs = 1});
  trainer.add<fulmen::LambdaCallback>({.on_train_batch_start = [](Context& ctx) {
    ctx.log("metric" + std::to_string(ctx.global_step()), 0.5, {.prog_bar = true});
  }});
  const auto start = Clock::now();
  const fulmen::FitResult result = trainer.fit(model, fulmen::tensor_loader(torch::ones({rows})));
  const double seconds = seconds_since(start);
  std::filesystem::remove_all(result.log_dir);
  return seconds;
}

/// The seconds of a whole fit that ranks and keeps a checkpoint of every step.
double kept_checkpoints(int saves) {
  Idle model({.metrics = 0});
  fulmen::Trainer trainer({.accelerator = "cpu", .enable_model_summary = false, .max_epochs = 1});
  trainer.add<fulmen::LambdaCallback>({.on_train_batch_start = [](Context& ctx) { ctx.log("score", 0.5); }});
  trainer.add<fulmen::ModelCheckpoint>(
      {.every_n_train_steps = 1, .monitor = fulmen::minimize("score"), .save_top_k = -1});
  const auto start = Clock::now();
  const fulmen::FitResult result = trainer.fit(model, fulmen::tensor_loader(torch::ones({saves})));
  const double seconds = seconds_since(start);
  std::filesystem::remove_all(result.log_dir);
  return seconds;
}

double by_hand(const Work& work) {
  const Idle model(work);
  const torch::Tensor data = torch::ones({work.samples});
  const torch::Tensor order = torch::randperm(work.samples);
  const auto start = Clock::now();
  for (int i = 0; i < work.samples; ++i) {
    model.loss(data.index_select(0, order.narrow(0, i, 1))).backward();
    const torch::NoGradGuard no_grad;
    at::_fused_sgd_(model.weights, {std::move(model.weights[0].mutable_grad())}, {}, 0, 0, 0.1, 0, false,
                    false, false);
  }
  return seconds_since(start);
}

/// How long a 1 GB checkpoint holds training up, over the time of a copy.
double checkpoint_stall() {
  Idle model({});
  const torch::Tensor large = model.register_buffer("large", torch::ones({250'000'000}));
  const auto before_copy = Clock::now();
  torch::Tensor copy = large.clone();
  const double copying = seconds_since(before_copy);
  copy.reset();

  fulmen::Trainer trainer({.accelerator = "cpu", .enable_model_summary = false, .max_epochs = 1});
  trainer.add<fulmen::ModelCheckpoint>({.every_n_train_steps = 2});
  std::vector<Clock::time_point> starts;
  trainer.add<fulmen::LambdaCallback>(
      {.on_train_batch_start = [&](Context&) { starts.push_back(Clock::now()); }});
  std::filesystem::remove_all(trainer.fit(model, fulmen::tensor_loader(torch::ones({3}))).log_dir);
  return std::chrono::duration<double>(starts[2] - starts[1]).count() / copying;
}

}  // namespace

// Results go to standard error, as the progress bar has standard output.
int main() try {
  fulmen::set_message_level(fulmen::MessageLevel::warning);
  at::set_num_threads(1);
  std::cerr << std::fixed << std::setprecision(2);
  const Work many{.samples = 10'000};
  std::cerr << "added to a step: "
            << median_of(7, [&] { return (fit(many) - by_hand(many)) * 1e6 / many.samples; }) << " µs\n";
  std::cerr << "between epochs: "
            << median_of(5, [] { return fit({.epochs = 1000, .samples = 2}) - fit({}); }) << " ms\n";
  std::cerr << "a 1 GB checkpoint: " << median_of(3, checkpoint_stall) << "× a copy\n";
  for (const int rows : {250, 500, 1000, 4000}) {
    std::cerr << "a new metric name in each of " << rows
              << " rows: " << median_of(3, [rows] { return new_names(rows); }) << " s\n";
    std::cerr << rows << " checkpoints, all kept: " << median_of(3, [rows] { return kept_checkpoints(rows); })
              << " s\n";
  }

  std::vector<double> memory;
  peak_mb();
  fit({.epochs = 100, .samples = 10'000}, [&](Context& ctx) {
    if (ctx.global_step() % 100'000 == 0) memory.push_back(peak_mb());
  });
  std::cerr << "peak memory in the first and the last 100,000 of a million steps: " << memory.front()
            << " and " << memory.back() << " MB\n";

  const Work base{.epochs = 2, .metrics = 10, .samples = 500, .tensors = 10};
  for (const auto& [name, field] :
       {std::pair("samples", &Work::samples), std::pair("metrics", &Work::metrics),
        std::pair("parameter tensors", &Work::tensors), std::pair("epochs", &Work::epochs)}) {
    Work more = base;
    more.*field *= 10;
    double memory_ratio = 0;
    const double time_ratio = median_of(3, [&] {
      peak_mb();
      const double seconds = fit(base);
      const double megabytes = peak_mb();
      const double ratio = fit(more) / seconds;
      memory_ratio = std::max(memory_ratio, peak_mb() / megabytes);
      return ratio;
    });
    std::cerr << "ten times the " << name << ": " << time_ratio << "× the time, " << memory_ratio
              << "× the peak memory\n";
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
