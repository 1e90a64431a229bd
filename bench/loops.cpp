// bench_loops LOOP MODEL STEPS DATA: trains from MODEL.pt, which it writes if it is not there, and prints a
// line for compare.py. LOOP is fulmen, fulmen_2, usual or tuned.
#include <chrono>
#include <iostream>
#include <sys/resource.h>

#include <fulmen/fulmen.h>

#include "fashion_mnist/dataset.h"

namespace {

namespace nn = torch::nn;
using Clock = std::chrono::steady_clock;
using Example = torch::data::Example<>;

constexpr std::int64_t batch_size = 64;
constexpr std::int64_t warm_up = 10;

nn::Sequential make_layers(std::string_view name) {
  // NOLINTBEGIN(*-return-braced-init-list): the constructor is explicit.
  if (name == "tiny") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 32), nn::ReLU(), nn::Linear(32, 10));
  }
  if (name == "mlp") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 128), nn::ReLU(),
                          nn::Linear(128, 10));
  }
  const auto convolution = [](int from, int to) {
    return nn::Conv2d(nn::Conv2dOptions(from, to, 3).padding(1));
  };
  return nn::Sequential(convolution(1, 16), nn::ReLU(), nn::MaxPool2d(2), convolution(16, 32), nn::ReLU(),
                        nn::MaxPool2d(2), nn::Flatten(), nn::Linear(32 * 7 * 7, 128), nn::ReLU(),
                        nn::Linear(128, 10));
  // NOLINTEND(*-return-braced-init-list)
}

struct Subject : fulmen::Model<> {
  explicit Subject(std::string_view name) : layers(register_module("layers", make_layers(name))) {}

  torch::Tensor loss(const Batch& batch) {
    if (steps++ == warm_up) start = Clock::now();
    return nn::functional::cross_entropy(layers->forward(batch.data), batch.target);
  }
  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor value = loss(batch);
    ctx.log("train_loss", value, {.prog_bar = true});
    return value;
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters());
  }

  nn::Sequential layers;
  std::int64_t steps = 0;
  Clock::time_point start;
};

void usual_loop(Subject& model, const Example& all) {
  struct Rows : torch::data::Dataset<Rows> {
    explicit Rows(Example given) : rows(std::move(given)) {}
    Example get(std::size_t index) override {
      return {rows.data[static_cast<std::int64_t>(index)], rows.target[static_cast<std::int64_t>(index)]};
    }
    std::optional<std::size_t> size() const override { return rows.data.size(0); }
    Example rows;
  };
  torch::optim::Adam optimizer(model.parameters());
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      Rows(all).map(torch::data::transforms::Stack<>()), batch_size);
  for (const Example& batch : *loader) {
    optimizer.zero_grad();
    model.loss(batch).backward();
    optimizer.step();
  }
}

/// One gather a batch, the fused kernel, and channels last.
void tuned_loop(Subject& model, const Example& all, bool channels_last) {
  const auto arrange = [&](const torch::Tensor& tensor) {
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
  const std::vector<torch::Tensor> counts(parameters.size(), torch::zeros({}));
  for (const torch::Tensor& rows : torch::arange(all.data.size(0)).split(batch_size)) {
    model.loss({arrange(all.data.index_select(0, rows)), all.target.index_select(0, rows)}).backward();
    const torch::NoGradGuard no_grad;
    std::vector<torch::Tensor> gradients;
    gradients.reserve(parameters.size());
    for (const torch::Tensor& parameter : parameters) {
      gradients.push_back(std::move(parameter.mutable_grad()));
    }
    counts.front().add_(1);
    at::_fused_adam_(parameters, gradients, means, squares, {}, counts, 1e-3, 0.9, 0.999, 0, 1e-8, false,
                     false);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw fulmen::Error("usage: bench_loops LOOP MODEL STEPS DATA; scripts/bench runs it");
  const std::string loop = argv[1];
  const std::string name = argv[2];
  const int ranks = loop == "fulmen_2" ? 2 : 1;
  const std::int64_t steps = std::stoll(argv[3]);
  Subject model(name);
  if (!std::filesystem::exists(name + ".pt")) fulmen::save_weights(model, name + ".pt");
  fulmen::load_weights(model, name + ".pt");
  const Example whole = fashion::read_split(argv[4], "train");
  if (!std::filesystem::exists("data.pt")) {
    fulmen::write_checkpoint(fulmen::Value::List{whole.data, whole.target}, "data.pt");
  }
  const Example all(whole.data.narrow(0, 0, steps * batch_size * ranks),
                    whole.target.narrow(0, 0, steps * batch_size * ranks));

  fulmen::Trainer trainer(
      {.accelerator = "cpu", .channels_last = name == "cnn", .devices = ranks, .max_epochs = 1});
  if (loop == "usual") {
    usual_loop(model, all);
  } else if (loop == "tuned") {
    tuned_loop(model, all, name == "cnn");
  } else {
    trainer.fit(model, fulmen::tensor_loader(all, {.batch_size = batch_size}));
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - model.start).count();
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  if (!trainer.is_global_zero()) return 0;
  const torch::NoGradGuard no_grad;
  const auto loss = model.loss({whole.data.slice(0, -1000), whole.target.slice(0, -1000)}).item<double>();
  std::cout << "RESULT " << static_cast<double>(steps - warm_up) / seconds << ' ' << loss << ' '
            << usage.ru_maxrss << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
