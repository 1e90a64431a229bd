// Times matrix products with and without `tuned_kernels`, and prints a Markdown table. The last line has the
// best rate of one core, in GFLOP/s.
#include <chrono>
#include <iomanip>
#include <iostream>
#include <random>

#include <fulmen/fulmen.h>

namespace {

struct Idle : fulmen::Model<torch::Tensor> {
  torch::Tensor weight = register_parameter("weight", torch::zeros({}));
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::SGD(parameters(), 1);
  }
};

/// The best of a few tries, within a Trainer's call.
double gigaflops(const torch::Tensor& a, const torch::Tensor& b, bool tuned) {
  const auto operations = 2.0 * static_cast<double>(a.numel() * b.size(-1));
  const int repeats = 1 + static_cast<int>(2e7 / (operations + 1e5));
  double best = 0;
  const auto time = [&](fulmen::Context&) {
    for (int tries = 0; tries < 7; ++tries) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < repeats; ++i) a.matmul(b);
      best = std::max(
          best,
          operations * repeats /
              std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count());
    }
  };
  Idle model;
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .enable_checkpointing = false,
                           .enable_model_summary = false,
                           .enable_progress_bar = false,
                           .logger = false,
                           .max_steps = 0,
                           .tuned_kernels = tuned});
  trainer.add<fulmen::LambdaCallback>({.on_fit_start = time});
  trainer.fit(model, fulmen::tensor_loader(torch::ones({1})));
  return best;
}

}  // namespace

int main() try {
  fulmen::set_message_level(fulmen::MessageLevel::warning);
  constexpr std::size_t products = 200;
  double peak = 0;
  std::cout << "| Speed of a product with `tuned_kernels` | least | 5th percentile | median | most "
               "|\n|---|---|---|---|---|\n";
  for (const int threads : {1, 2}) {
    at::set_num_threads(threads);
    std::mt19937 dice(0);  // NOLINT(*-random-generator-seed): the same shapes each time.
    // From 64, which Fulmen's kernel gets on any processor, to 2,048, and half of them powers of two.
    const auto side = [&] {
      const double power = std::uniform_real_distribution(6.0, 11.0)(dice);
      return std::llround(std::exp2(dice() % 2 == 0 ? std::round(power) : power));
    };
    std::vector<double> ratios;
    while (ratios.size() < products) {
      const std::array<std::int64_t, 3> sides = {side(), side(), side()};
      const std::int64_t work = sides[0] * sides[1] * sides[2];
      if (work > 1 << 28) continue;
      const std::int64_t count = work < 1 << 21 && dice() % 2 == 0 ? 32 : 1;
      const auto matrices = [&](std::int64_t rows, std::int64_t columns) {
        return (dice() % 2 == 0 ? torch::randn({count, rows, columns})
                                : torch::randn({count, columns, rows}).mT())
            .squeeze(0);
      };
      const torch::Tensor a = matrices(sides[0], sides[1]);
      const torch::Tensor b = matrices(sides[1], sides[2]);
      gigaflops(a, b, false);  // The first to run would pay for the heap's growth.
      const double tuned = gigaflops(a, b, true);
      ratios.push_back(tuned / gigaflops(a, b, false));
      if (threads == 1) peak = std::max(peak, tuned);
    }
    std::ranges::sort(ratios);
    std::cout << "| " << (threads == 1 ? "1 thread" : "2 threads") << " |" << std::fixed
              << std::setprecision(2);
    for (const std::size_t place : {0UL, products / 20, products / 2, products - 1})
      std::cout << ' ' << ratios[place] << "× |";
    std::cout << '\n';
  }
  std::cout << '\n' << std::setprecision(0) << peak << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
