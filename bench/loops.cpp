// bench_loops LOOP ACCELERATOR MODEL:STEPS:EPOCHS...: one of compare.py's workers. At each line of input it
// does the next task, on the data and weights in the current folder. LOOP is usual, tuned, or a name for
// Fulmen. Such a name may have "compile", "untuned" for no tuned kernels, "exported" for the model from
// Python's file, and "_ranks" at its end for two.
#include <chrono>
#include <fstream>
#include <iostream>
#include <sys/resource.h>

#include <fulmen/fulmen.h>

#include "layers.h"

namespace {

namespace nn = torch::nn;
using Clock = std::chrono::steady_clock;
using Example = torch::data::Example<>;

constexpr std::int64_t batch_size = 64;
constexpr std::int64_t warm_up = 10;
constexpr double rate = 1e-4;  // At a higher one, rounding alone moves the last loss by several percent.

struct Task {
  std::string model;
  std::int64_t steps = 0;
  std::int64_t epochs = 0;
  at::Device device = at::kCPU;
};

struct Subject : fulmen::Model<> {
  Subject(const std::string& name, bool from_python) {
    if (from_python) {
      exported = register_module("layers", fulmen::load_exported(name + ".pt2"));
    } else {
      layers = register_module("layers", make_layers(name));
      fulmen::load_weights(*layers, name + ".pt");
    }
  }

  torch::Tensor loss(const Batch& batch) {
    if (steps++ == warm_up) start = Clock::now();
    return nn::functional::cross_entropy(
        exported ? exported->forward(batch.data) : layers->forward(batch.data), batch.target);
  }
  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor value = loss(batch);
    ctx.log("train_loss", value, {.prog_bar = true});
    return value;
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters(), rate);
  }

  nn::Sequential layers = nullptr;
  std::shared_ptr<fulmen::ExportedModule> exported;
  std::int64_t steps = 0;
  Clock::time_point start;
};

void usual_loop(Subject& model, const Example& all, const Task& task) {
  struct Rows : torch::data::Dataset<Rows> {
    explicit Rows(Example given) : rows(std::move(given)) {}
    Example get(std::size_t index) override {
      return {rows.data[static_cast<std::int64_t>(index)], rows.target[static_cast<std::int64_t>(index)]};
    }
    std::optional<std::size_t> size() const override { return rows.data.size(0); }
    Example rows;
  };
  model.to(task.device);
  torch::optim::Adam optimizer(model.parameters(), rate);
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      Rows(all).map(torch::data::transforms::Stack<>()), batch_size);
  for (std::int64_t epoch = 0; epoch < task.epochs; ++epoch) {
    for (const Example& batch : *loader) {
      optimizer.zero_grad();
      model.loss({batch.data.to(task.device), batch.target.to(task.device)}).backward();
      optimizer.step();
    }
  }
}

/// One gather a batch, the fused kernel, and channels last.
void tuned_loop(Subject& model, const Example& all, const Task& task) {
  const bool channels_last = task.model == "cnn";
  const auto arrange = [&](const torch::Tensor& given) {
    const torch::Tensor tensor = given.to(task.device, /*non_blocking=*/true);
    return channels_last && tensor.dim() == 4
               ? tensor.to(tensor.options(), false, false, at::MemoryFormat::ChannelsLast)
               : tensor;
  };
  const std::vector<torch::Tensor> parameters = model.parameters();
  std::vector<torch::Tensor> means;
  std::vector<torch::Tensor> squares;
  for (const torch::Tensor& parameter : parameters) {
    parameter.set_data(arrange(parameter.detach()));
    means.push_back(torch::zeros_like(parameter));
    squares.push_back(torch::zeros_like(parameter));
  }
  const std::vector<torch::Tensor> counts(parameters.size(), torch::zeros({}, task.device));
  for (const torch::Tensor& rows : torch::arange(all.data.size(0)).repeat(task.epochs).split(batch_size)) {
    model.loss({arrange(all.data.index_select(0, rows)), arrange(all.target.index_select(0, rows))})
        .backward();
    const torch::NoGradGuard no_grad;
    std::vector<torch::Tensor> gradients;
    gradients.reserve(parameters.size());
    for (const torch::Tensor& parameter : parameters) {
      gradients.push_back(std::move(parameter.mutable_grad()));
    }
    counts.front().add_(1);
    at::_fused_adam_(parameters, gradients, means, squares, {}, counts, rate, 0.9, 0.999, 0, 1e-8, false,
                     false);
  }
}

/// Returns false at the end of the input.
bool perform(const std::string& loop, const Task& task, const Example& whole) {
  const int ranks = loop.ends_with("_ranks") ? 2 : 1;
  Subject model(task.model, loop.find("exported") != std::string::npos);
  const Example all(whole.data.narrow(0, 0, task.steps * batch_size),
                    whole.target.narrow(0, 0, task.steps * batch_size));
  fulmen::Trainer trainer({.accelerator = task.device.str(),
                           .channels_last = task.model == "cnn",
                           .compile = loop.find("compile") != std::string::npos,
                           .devices = ranks,
                           .max_epochs = task.epochs,
                           .tuned_kernels = loop.find("untuned") == std::string::npos});
  if (std::string line; trainer.is_global_zero() && !std::getline(std::cin, line)) return false;
  std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak of memory.
  if (loop == "usual") {
    usual_loop(model, all, task);
  } else if (loop == "tuned") {
    tuned_loop(model, all, task);
  } else {
    trainer.fit(model, fulmen::tensor_loader(all, {.batch_size = batch_size}));
  }
  model.to(at::kCPU);  // This waits for a device.
  const double speed = static_cast<double>(model.steps - warm_up) /
                       std::chrono::duration<double>(Clock::now() - model.start).count();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  if (!trainer.is_global_zero()) return true;
  const torch::NoGradGuard no_grad;
  double loss = 0;  // In batches, so that the allocator sees nothing larger than in training.
  for (const torch::Tensor& rows : torch::arange(16 * batch_size).split(batch_size)) {
    loss +=
        model.loss({whole.data.index_select(0, rows), whole.target.index_select(0, rows)}).item<double>() /
        16;
  }
  std::cout << "RESULT " << speed << ' ' << loss << ' ' << usage.ru_maxrss << '\n' << std::flush;
  return true;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) {
    throw fulmen::Error("usage: bench_loops LOOP ACCELERATOR MODEL:STEPS:EPOCHS...; scripts/bench runs it");
  }
  const fulmen::Value data = fulmen::read_checkpoint("data.pt");
  const Example whole(data.as_list().at(0).as_tensor(), data.as_list().at(1).as_tensor());
  for (const char* text : std::span(argv + 3, argv + argc)) {
    Task task{.model = "", .device = at::Device(argv[2])};
    std::istringstream parts(text);
    std::getline(parts, task.model, ':') >> task.steps;
    parts.ignore() >> task.epochs;
    if (!perform(argv[1], task, whole)) return 1;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
