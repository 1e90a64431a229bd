#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <torch/torch.h>

#include <fulmen/data/indexed.h>
#include <fulmen/trainer/trainer.h>

// What the tests train, and on what. It needs no test framework. A test includes the other headers that it
// uses, and not fulmen.h, so that an edit to one of them rebuilds few tests.
namespace fulmen::testing {

namespace fs = std::filesystem;
using Example = torch::data::Example<>;
using Hook = std::function<void(Context&)>;

/// Without a bar, a summary, loggers or the default checkpoints; on several ranks, under ddp_spawn.
TrainerOptions quiet(TrainerOptions options);
TrainerOptions logged(TrainerOptions options);

/// The same regression samples at every call.
Example samples(std::int64_t count);
Loader<Example> loader_of(std::int64_t count, const LoaderOptions& options = {.batch_size = 4});

torch::Tensor flat_weights(const torch::nn::Module& module);
double distance(const torch::nn::Module& a, const torch::nn::Module& b);

/// A 4-8-3 regressor that always starts from the same weights. Its functions stand in for overrides.
struct Net : Model<> {
  Net();

  torch::nn::Linear fc1 = register_module("fc1", torch::nn::Linear(4, 8));
  torch::nn::Linear fc2 = register_module("fc2", torch::nn::Linear(8, 3));
  double dropout = 0;
  std::function<torch::Tensor(const torch::Tensor&)> between;
  std::function<Optimizers(Context&)> optimizers;
  std::function<torch::Tensor(const Batch&, Context&)> step;
  Hook in_training;
  Hook in_evaluation;

  torch::Tensor forward(const torch::Tensor& x);
  torch::Tensor loss(const Batch& batch) { return torch::mse_loss(forward(batch.data), batch.target); }

  torch::Tensor training_step(const Batch& batch, Context& ctx) override;
  void validation_step(const Batch& batch, Context& ctx) override;
  void test_step(const Batch& batch, Context& ctx) override;
  void predict_step(const Batch& batch, Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
};

/// One weight w = 0 with the loss -mean(w x) and SGD at rate 1, so that each step adds the mean of its x to
/// w.
struct Adder : Model<torch::Tensor> {
  torch::Tensor w = register_parameter("w", torch::zeros({}));
  std::function<Optimizers(Context&)> optimizers;
  std::function<torch::Tensor(const torch::Tensor&, Context&)> step;
  /// What validation logs as "score". By default, (w - 4)^2.
  std::function<double(Context&)> score;

  double value() const { return w.item<double>(); }
  torch::Tensor loss(const torch::Tensor& x) const { return -(w * x).mean(); }

  torch::Tensor training_step(const torch::Tensor& x, Context& ctx) override;
  void validation_step(const torch::Tensor& x, Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
};

Loader<torch::Tensor> numbers(const std::vector<double>& x, const LoaderOptions& options = {});
Loader<torch::Tensor> ones(std::int64_t count = 4, const LoaderOptions& options = {});
/// A stream that ends after `count` batches of one 1.
Loader<torch::Tensor> stream_of_ones(std::int64_t count);

/// LibTorch's optimizers, by the names that `optimizer_named` takes.
inline constexpr std::array optimizer_names = {"SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "LBFGS"};
/// With the options that give it the most state.
std::shared_ptr<torch::optim::Optimizer> optimizer_named(const std::string& name,
                                                         const std::vector<torch::Tensor>& parameters,
                                                         double lr);

struct Rows : Logger {
  Rows() { register_state("rows", rows); }
  void log_metrics(const Metrics& metrics, std::int64_t step) override { rows.emplace_back(step, metrics); }
  std::vector<std::pair<std::int64_t, Metrics>> rows;
};

/// Throws in a rank, where an EXPECT would go unseen.
void require(bool holds, const std::string& what);
/// Throws unless the value is the same on every rank.
void require_agreement(Context& ctx, const Value& value);

/// The message of what `work` throws, or "nothing was thrown".
std::string error_of(const std::function<void()>& work);

}  // namespace fulmen::testing
