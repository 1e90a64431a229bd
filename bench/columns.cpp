// bench_columns MODEL: times `fulmen_predict` on an exported 9-64-1 network with tanh, beside the same
// network in LibTorch alone, and on two threads beside one. Each thread has a core, and the loops take turns.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <iomanip>
#include <iostream>
#include <thread>

#include <fulmen/c/fulmen.h>
#include <fulmen/fulmen.h>

namespace {

constexpr std::int64_t width = 9;
constexpr int turns = 61;
constexpr std::chrono::milliseconds turn_time(40);

using Call = std::function<void(float* x, float* y, std::int64_t columns)>;

/// The columns a second that the `threads` take together, each from memory of its own.
double rate_of(const Call& call, std::int64_t columns, int threads) {
  std::vector<double> rates(static_cast<std::size_t>(threads));
  const auto work = [&](double& rate) {
    constexpr std::int64_t calls = 100;
    std::vector<float> x(static_cast<std::size_t>(calls * columns * width), 0.5F);
    std::vector<float> y(static_cast<std::size_t>(calls * columns));
    call(x.data(), y.data(), columns);
    const auto start = std::chrono::steady_clock::now();
    std::int64_t done = 0;
    std::chrono::duration<double> time{};
    for (; time < turn_time; time = std::chrono::steady_clock::now() - start, done += calls * columns) {
      for (std::int64_t i = 0; i < calls; ++i)
        call(x.data() + (i * columns * width), y.data() + (i * columns), columns);
    }
    rate = static_cast<double>(done) / time.count();
  };
  {
    std::vector<std::jthread> team;
    team.reserve(rates.size());
    for (double& rate : rates) team.emplace_back(work, std::ref(rate));
  }
  return std::reduce(rates.begin(), rates.end());
}

void print_spread(std::vector<double> values) {
  std::ranges::sort(values);
  std::cout << " **" << values[turns / 2] << "×** (" << values[turns / 4] << '-' << values[3 * turns / 4]
            << ") |";
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw fulmen::Error("usage: bench_columns MODEL; scripts/bench runs it");
  std::ofstream("columns.yaml") << "predict_only: true\nmodel: {file: '" << argv[1]
                                << "'}\ntrainer: {accelerator: cpu}\n";
  fulmen_trainer* trainer = nullptr;
  if (fulmen_create(&trainer, "columns.yaml", nullptr, nullptr) != FULMEN_OK)
    throw fulmen::Error(fulmen_last_error());
  const Call ours = [trainer](float* x, float* y, std::int64_t columns) {
    const std::array shapes = {std::array{columns, width}, std::array<std::int64_t, 2>{columns, 1}};
    const fulmen_array input{x, FULMEN_FLOAT32, 2, shapes[0].data(), nullptr};
    const fulmen_array output{y, FULMEN_FLOAT32, 2, shapes[1].data(), nullptr};
    if (fulmen_predict(trainer, &input, 1, &output, 1) != FULMEN_OK) throw fulmen::Error(fulmen_last_error());
  };
  torch::nn::Linear first(width, 64);
  torch::nn::Linear second(64, 1);
  const Call bare = [&](float* x, float* y, std::int64_t columns) {
    const c10::InferenceMode inference;
    const torch::Tensor result = second(first(torch::from_blob(x, {columns, width})).tanh());
    std::copy_n(result.const_data_ptr<float>(), columns, y);
  };

  std::cout << "| Columns in a call | µs a call | Time over bare LibTorch's | Two threads over one | The "
               "same for bare LibTorch |\n"
            << "|---|---|---|---|---|\n"
            << std::fixed << std::setprecision(2);
  for (const std::int64_t columns : {1, 64}) {
    std::array<std::vector<double>, 4> figures;
    for (int turn = 0; turn < turns; ++turn) {
      const std::array rates = {rate_of(ours, columns, 2), rate_of(ours, columns, 1),
                                rate_of(bare, columns, 1), rate_of(bare, columns, 2)};
      figures[0].push_back(1e6 * static_cast<double>(columns) / rates[1]);
      figures[1].push_back(rates[2] / rates[1]);
      figures[2].push_back(rates[0] / rates[1]);
      figures[3].push_back(rates[3] / rates[2]);
    }
    std::ranges::sort(figures[0]);
    std::cout << "| " << columns << " | " << figures[0][turns / 2] << " |";
    for (const std::vector<double>& ratios : std::span(figures).subspan(1)) print_spread(ratios);
    std::cout << '\n';
  }
  fulmen_destroy(trainer);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
