// bench_real LOOP MODEL STEPS: one of real.py's workers. It trains the exported model in the current
// folder on its one batch, and times that many steps at each line of input. LOOP may have "compile", which
// also asks for `channels_last`, and "bf16". It builds against the last release too.
#include <chrono>
#include <iostream>
#include <sys/resource.h>

#include <fulmen/fulmen.h>

namespace {

using Clock = std::chrono::steady_clock;
using Tensors = std::vector<torch::Tensor>;

struct Subject : fulmen::Model<Tensors> {
  Subject(const std::string& name, std::int64_t steps_of_a_turn)
      : net(register_module("net", fulmen::load_exported(name + ".pt2"))), steps(steps_of_a_turn) {}

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    if (ctx.global_step() % steps == 0 && !next_turn()) std::quick_exit(0);
    torch::Tensor loss = net->run(batch).front();
    ctx.log("train_loss", loss, {.batch_size = 1, .prog_bar = true});
    last_loss = loss.detach();
    return loss;
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::AdamW(parameters(), 1e-4);
  }

  /// Reports the last turn, and waits. Returns false at the end of the input.
  bool next_turn() {
    if (last_loss.defined()) {
      const std::chrono::duration<double> time = Clock::now() - start;
      rusage usage{};
      getrusage(RUSAGE_SELF, &usage);
      std::cout << "\nRESULT " << static_cast<double>(steps) / time.count() << ' ' << last_loss.item<double>()
                << ' ' << usage.ru_maxrss << '\n'
                << std::flush;
    }
    std::string line;
    const bool goes_on = !std::getline(std::cin, line).fail();
    start = Clock::now();
    return goes_on;
  }

  std::shared_ptr<fulmen::ExportedModule> net;
  std::int64_t steps;
  torch::Tensor last_loss;
  Clock::time_point start;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw fulmen::Error("usage: bench_real LOOP MODEL STEPS; scripts/bench runs it");
  const std::string loop = argv[1];
  const std::string name = argv[2];
  Tensors batch;
  const fulmen::Value saved = fulmen::read_checkpoint(name + ".pt");
  for (const fulmen::Value& tensor : saved.as_list()) batch.push_back(tensor.as_tensor());

  fulmen::TrainerOptions options{.accelerator = "cpu", .max_steps = 1'000'000};
  if (loop.find("compile") != std::string::npos) options.channels_last = options.compile = true;
  if (loop.find("bf16") != std::string::npos) options.precision = fulmen::Precision::bf16_mixed;
  fulmen::seed_everything(0);
  Subject model(name, std::stoi(argv[3]));
  fulmen::Trainer(options).fit(
      model, fulmen::stream_loader([&](const fulmen::StreamPosition&) { return std::optional(batch); }));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
