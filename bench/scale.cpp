// Times what larger models and larger jobs use, each in pairs of runs beside the plain way, and prints a
// Markdown table. With an argument, it has only the rows whose name contains that.
#include <algorithm>
#include <chrono>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <malloc.h>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "../examples/gpt/gpt.h"
#include "layers.h"

namespace {

using Clock = std::chrono::steady_clock;
using fulmen::Context;

constexpr std::int64_t warm_up = 3;

/// `measure(true)` is the subject, and `measure(false)` what it is compared with.
void print_row(std::string_view what, std::size_t pairs, const std::function<double(bool)>& measure) {
  std::array<std::vector<double>, 3> columns;
  auto& [subject, plain, ratios] = columns;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    for (const bool is_subject : {pair % 2 == 0, pair % 2 != 0})
      (is_subject ? subject : plain).push_back(measure(is_subject));
    ratios.push_back(subject.back() / plain.back());
  }
  for (std::vector<double>& column : columns) std::ranges::sort(column);
  std::cout << "| " << what << " | " << subject[pairs / 2] << " | " << plain[pairs / 2] << " | **"
            << ratios[pairs / 2] << "×** (" << ratios[pairs / 4] << '-' << ratios[pairs * 3 / 4] << ") |\n"
            << std::flush;
}

double wall_ms() {
  return std::chrono::duration<double, std::milli>(Clock::now().time_since_epoch()).count();
}

double cpu_ms() {
  return 1e3 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
}

/// The mean over the ranks of what `clock` counts in a step.
template <class Model>
double per_step(Model& model, const torch::data::Example<>& batch, fulmen::TrainerOptions options,
                double (*clock)(), const fulmen::LambdaCallbackOptions& hooks = {}) {
  options.accelerator = "cpu";
  options.enable_checkpointing = options.enable_model_summary = options.enable_progress_bar = options.logger =
      false;
  options.strategy = fulmen::Strategy::ddp_spawn;
  const std::int64_t steps = *options.max_steps - warm_up;
  const std::int64_t ranks = options.devices.count().value_or(1);
  double start = 0;
  fulmen::Trainer trainer(options);
  trainer.add<fulmen::LambdaCallback>(hooks);
  trainer.add<fulmen::LambdaCallback>(
      {.on_train_batch_start = [&](Context& ctx) { start = ctx.global_step() == warm_up ? clock() : start; },
       .on_train_epoch_end =
           [&](Context& ctx) { ctx.log("each", (clock() - start) / static_cast<double>(steps)); }});
  const auto copies = static_cast<std::size_t>((steps + warm_up) * ranks);
  const auto loader = fulmen::tensor_loader(torch::cat(std::vector(copies, batch.data)),
                                            torch::cat(std::vector(copies, batch.target)),
                                            {.batch_size = batch.data.size(0)});
  return trainer.fit(model, loader).metrics.at("each");
}

struct Classifier : fulmen::Model<> {
  explicit Classifier(const torch::nn::Sequential& given) : layers(register_module("layers", given)) {}
  torch::Tensor training_step(const Batch& batch, Context& ctx) override {
    torch::Tensor loss = torch::nn::functional::cross_entropy(layers->forward(batch.data), batch.target);
    ctx.log("train_loss", loss);
    return loss;
  }
  fulmen::Optimizers configure_optimizers(Context& /*ctx*/) override {
    return torch::optim::AdamW(parameters(), 1e-5);
  }

  torch::nn::Sequential layers;
};

double large_step_ms(bool sharded) {
  torch::nn::Sequential layers;
  for (int i = 0; i < 12; ++i) layers->push_back(torch::nn::Linear(2048, 2048));
  Classifier model(layers);
  return per_step(model, {torch::randn({16, 2048}), torch::randint(10, {16})},
                  {.devices = 4,
                   .max_steps = warm_up + 10,
                   .shard = sharded ? fulmen::Shard::optimizer : fulmen::Shard::none},
                  wall_ms);
}

constexpr int many_ranks = 32;
constexpr std::int64_t small_steps = 30;

/// The mean CPU time that a rank spends on one of Gloo's all-reduces, with nothing of Fulmen's around it.
double bare_all_reduce_ms(Context& ctx) {
  using c10d::ProcessGroupGloo;
  const auto options = ProcessGroupGloo::Options::create(std::chrono::minutes(5));
  options->devices.push_back(ProcessGroupGloo::createDeviceForHostname("127.0.0.1"));
  const c10::intrusive_ptr<c10d::Backend> gloo = c10::make_intrusive<ProcessGroupGloo>(
      c10::make_intrusive<c10d::FileStore>("gloo.store", many_ranks), ctx.rank(), many_ranks, options);
  std::vector<at::Tensor> gradients = {
      torch::zeros_like(torch::nn::utils::parameters_to_vector(ctx.model().parameters()))};
  double start = 0;
  for (std::int64_t step = 0; step < warm_up + small_steps; ++step) {
    if (step == warm_up) start = cpu_ms();
    gloo->allreduce(gradients)->wait();
  }
  return ctx.all_reduce((cpu_ms() - start) / small_steps, fulmen::Reduce::mean);
}

double small_step_cpu_ms(bool whole_step) {
  Classifier model(make_layers("tiny"));
  double bare = 0;
  model.register_state("bare", bare);
  std::filesystem::remove("gloo.store");
  const double step =
      per_step(model, {torch::randn({64, 1, 28, 28}), torch::randint(10, {64})},
               {.devices = many_ranks, .max_steps = warm_up + (whole_step ? small_steps : 1)}, cpu_ms,
               {.on_train_end = [&](Context& ctx) { bare = whole_step ? 0 : bare_all_reduce_ms(ctx); }});
  return whole_step ? step : bare;
}

torch::data::Example<> passages() {
  return {torch::randint(256, {8, gpt::context}), torch::randint(256, {8, gpt::context})};
}

double gpt_step_ms(bool recompute) {
  gpt::Gpt model(12, recompute);
  return per_step(model, passages(), {.max_steps = warm_up + 10}, wall_ms);
}

/// Follows the bytes in the tensors that it has allocated.
struct MeteredAllocator final : c10::Allocator {
  static inline std::size_t live = 0;
  static inline std::size_t peak = 0;

  static void release(void* memory) {
    live -= malloc_usable_size(memory);
    c10::free_cpu(memory);
  }
  c10::DataPtr allocate(std::size_t size) override {
    void* memory = c10::alloc_cpu(size);
    peak = std::max(peak, live += malloc_usable_size(memory));
    return {memory, memory, release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
};

/// The peak of a forward and a backward pass, gradients included.
double gpt_step_megabytes(bool recompute) {
  gpt::Gpt model(12, recompute);
  const torch::data::Example<> batch = passages();
  MeteredAllocator metered;
  c10::Allocator* usual = c10::GetCPUAllocator();
  c10::SetCPUAllocator(&metered);
  MeteredAllocator::peak = 0;
  torch::nn::functional::cross_entropy(model.forward(batch.data).flatten(0, 1), batch.target.flatten())
      .backward();
  c10::SetCPUAllocator(usual);
  return static_cast<double>(MeteredAllocator::peak) / 1e6;
}

}  // namespace

int main(int argc, char** argv) try {
  const auto row = [wanted = argc > 1 ? argv[1] : ""](std::string_view what, std::size_t pairs,
                                                      double (*measure)(bool)) {
    if (what.find(wanted) != std::string_view::npos) print_row(what, pairs, measure);
  };
  fulmen::set_message_level(fulmen::MessageLevel::warning);
  at::set_num_threads(1);
  std::cout << std::fixed << std::setprecision(2) << "| | With | Without | Ratio |\n|---|---|---|---|\n";
  row("`recompute`, MB in a pass", 1, gpt_step_megabytes);
  row("`recompute`, ms a step", 41, gpt_step_ms);
  row("Sharding through shared memory, ms a step", 5, large_step_ms);
  setenv("FULMEN_TRANSPORT", "gloo", 1);
  row("Sharding through Gloo, ms a step", 5, large_step_ms);
  row("A step around an all-reduce on 32 ranks, ms of CPU", 5, small_step_cpu_ms);
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
