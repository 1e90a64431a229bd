// Times training steps on two ranks with and without sync_batchnorm, in pairs of runs, and prints a Markdown
// table.
#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>

#include <fulmen/fulmen.h>

namespace {

namespace nn = torch::nn;
using Clock = std::chrono::steady_clock;

constexpr std::int64_t batch_size = 32;
constexpr std::int64_t warm_up = 5;
constexpr std::size_t pairs = 5;

/// Six layers of 64 channels on 16 by 16 pixels, or of 256 features, each with its batch norm.
struct Subject : fulmen::Model<torch::Tensor> {
  explicit Subject(bool of_images) {
    for (int i = 0; i < 6; ++i) {
      if (of_images) {
        layers->push_back(nn::Conv2d(nn::Conv2dOptions(64, 64, 3).padding(1)));
        layers->push_back(nn::BatchNorm2d(64));
      } else {
        layers->push_back(nn::Linear(256, 256));
        layers->push_back(nn::BatchNorm1d(256));
      }
      layers->push_back(nn::ReLU());
    }
  }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    if (ctx.global_step() == warm_up) start = Clock::now();
    return layers->forward(batch).mean();
  }
  void on_train_epoch_end(fulmen::Context& ctx) override {
    ctx.log("ms", std::chrono::duration<double, std::milli>(Clock::now() - start).count());
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters());
  }

  nn::Sequential layers = register_module("layers", nn::Sequential());
  Clock::time_point start;
};

double ms_per_step(bool of_images, bool syncs) {
  const std::int64_t steps = of_images ? 10 : 100;
  const std::int64_t samples = (warm_up + steps) * batch_size * 2;
  Subject model(of_images);
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .channels_last = true,
                           .devices = 2,
                           .enable_checkpointing = false,
                           .enable_model_summary = false,
                           .enable_progress_bar = false,
                           .logger = false,
                           .max_epochs = 1,
                           .strategy = fulmen::Strategy::ddp_spawn,
                           .sync_batchnorm = syncs});
  const torch::Tensor data = of_images ? torch::randn({samples, 64, 16, 16}) : torch::randn({samples, 256});
  return trainer.fit(model, fulmen::tensor_loader(data, {.batch_size = batch_size})).metrics.at("ms") /
         static_cast<double>(steps);
}

void print_row(bool of_images, bool shared) {
  setenv("FULMEN_TRANSPORT", shared ? "auto" : "gloo", 1);
  std::vector<double> own;
  std::vector<double> synced;
  std::vector<double> ratios;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    for (const bool syncs : {pair % 2 == 0, pair % 2 != 0})
      (syncs ? synced : own).push_back(ms_per_step(of_images, syncs));
    ratios.push_back(synced.back() / own.back());
  }
  for (std::vector<double>* values : {&own, &synced, &ratios}) std::ranges::sort(*values);
  std::cout << "| " << (of_images ? "convolutions" : "linear layers") << " | "
            << (shared ? "shared memory" : "Gloo") << " | " << own[pairs / 2] << " | " << synced[pairs / 2]
            << " | **" << ratios[pairs / 2] << "×** (" << ratios.front() << '-' << ratios.back() << ") |\n"
            << std::flush;
}

}  // namespace

int main() try {
  fulmen::set_message_level(fulmen::MessageLevel::warning);
  at::set_num_threads(1);
  std::cout
      << std::fixed << std::setprecision(2)
      << "| Model | Transport | Off, ms a step | On, ms a step | Time over off |\n|---|---|---|---|---|\n";
  for (const bool of_images : {true, false}) {
    for (const bool shared : {true, false}) print_row(of_images, shared);
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
