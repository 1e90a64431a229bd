// Times whole training steps over shared memory and over Gloo, in pairs of runs, and prints a Markdown table.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <sstream>

#include <fulmen/fulmen.h>

#include "layers.h"

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t batch_size = 64;
constexpr std::int64_t warm_up = 10;
constexpr std::size_t pairs = 5;

bool maps_shared_memory() {
  std::ostringstream maps;
  maps << std::ifstream("/proc/self/maps").rdbuf();
  return maps.view().find("/memfd:fulmen") != std::string_view::npos;
}

struct Subject : fulmen::Model<> {
  explicit Subject(std::string_view name) : layers(register_module("layers", make_layers(name))) {}

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    if (ctx.global_step() == warm_up) start = Clock::now();
    torch::Tensor loss = torch::nn::functional::cross_entropy(layers->forward(batch.data), batch.target);
    ctx.log("train_loss", loss);
    return loss;
  }
  void on_train_epoch_end(fulmen::Context& ctx) override {
    ctx.log("ms", std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    ctx.log("shared", maps_shared_memory() ? 1.0 : 0.0);
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters());
  }

  torch::nn::Sequential layers;
  Clock::time_point start;
};

double ms_per_step(std::string_view name, int ranks, bool shared) {
  setenv("FULMEN_TRANSPORT", shared ? "auto" : "gloo", 1);
  const std::int64_t steps = name == "cnn" ? 20 : 100;
  const std::int64_t samples = (warm_up + steps) * batch_size * ranks;
  const torch::data::Example<> data(torch::randn({samples, 1, 28, 28}), torch::randint(10, {samples}));
  Subject model(name);
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .channels_last = name == "cnn",
                           .devices = ranks,
                           .enable_checkpointing = false,
                           .enable_model_summary = false,
                           .enable_progress_bar = false,
                           .max_epochs = 1,
                           .strategy = fulmen::Strategy::ddp_spawn});
  const fulmen::FitResult result =
      trainer.fit(model, fulmen::tensor_loader(data, {.batch_size = batch_size}));
  std::filesystem::remove_all(result.log_dir);
  if ((result.metrics.at("shared") > 0) != shared) throw fulmen::Error("the ranks took the other transport");
  return result.metrics.at("ms") / static_cast<double>(steps);
}

void print_row(std::string_view name, int ranks) {
  std::vector<double> shared;
  std::vector<double> gloo;
  std::vector<double> ratios;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    for (const bool use_shared : {pair % 2 == 0, pair % 2 != 0}) {
      (use_shared ? shared : gloo).push_back(ms_per_step(name, ranks, use_shared));
    }
    ratios.push_back(gloo.back() / shared.back());
  }
  for (std::vector<double>* values : {&shared, &gloo, &ratios}) std::ranges::sort(*values);
  std::cout << "| " << name << " | " << ranks << " | " << shared[pairs / 2] << " | " << gloo[pairs / 2]
            << " | **" << ratios[pairs / 2] << "×** (" << ratios.front() << '-' << ratios.back() << ") |\n"
            << std::flush;
}

}  // namespace

int main() try {
  fulmen::set_message_level(fulmen::MessageLevel::warning);
  at::set_num_threads(1);
  std::cout << std::fixed << std::setprecision(2)
            << "| Model | Ranks | Shared memory, ms a step | Gloo, ms a step | Speed over Gloo's |\n"
            << "|---|---|---|---|---|\n";
  for (const int ranks : {2, 4}) {
    for (const char* name : {"tiny", "mlp", "cnn"}) print_row(name, ranks);
  }
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
