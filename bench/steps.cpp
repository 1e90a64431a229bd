// steps MODEL INPUTS OUTPUTS SAMPLES: the C++ half of steps.py. For each count that it reads, it takes that
// many steps, and prints the seconds.
#include <iostream>

#include <fulmen/fulmen.h>

namespace {

struct Surrogate : fulmen::Model<> {
  explicit Surrogate(const char* file) : net(register_module("net", fulmen::load_exported(file))) {}

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor loss = torch::mse_loss(net->forward(batch.data), batch.target);
    ctx.log("train_loss", loss, {.prog_bar = true});
    return loss;
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters(), 1e-3);
  }

  std::shared_ptr<fulmen::ExportedModule> net;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 5) throw fulmen::Error("usage: bench_steps MODEL INPUTS OUTPUTS SAMPLES");
  const std::int64_t samples = std::stoll(argv[4]);
  const torch::data::Example<> batch(torch::rand({samples, std::stoll(argv[2])}),
                                     torch::rand({samples, std::stoll(argv[3])}));
  Surrogate model(argv[1]);
  fulmen::Trainer trainer(
      {.accelerator = "cpu", .enable_model_summary = false, .enable_progress_bar = false});
  auto stepper = trainer.stepper(model);
  for (int count = 0; std::cin >> count;) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < count; ++i) stepper.step(batch).item<float>();
    std::cout << std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() << '\n'
              << std::flush;
  }
  stepper.finish();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
