// Prunes the Fashion-MNIST MLP to 90%, and prints accuracy against sparsity.
//
//   pruning [DATA_FOLDER]
#include <cmath>
#include <iomanip>
#include <iostream>

#include <fulmen/fulmen.h>

#include "fashion_mnist/dataset.h"

namespace {

namespace nn = torch::nn;

struct Mlp : fulmen::Model<> {
  nn::Sequential layers =
      register_module("layers", nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(),
                                               nn::Linear(256, 128), nn::ReLU(), nn::Linear(128, 10)));

  torch::Tensor training_step(const Batch& batch, fulmen::Context& /*ctx*/) override {
    return nn::functional::cross_entropy(layers->forward(batch.data), batch.target);
  }

  void validation_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.log("val_acc", fulmen::accuracy(layers->forward(batch.data), batch.target));
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters());
  }
};

}  // namespace

int main(int argc, char** argv) try {
  const std::filesystem::path folder = argc > 1 ? argv[1] : fashion::bundled_data();
  const auto train =
      fulmen::tensor_loader(fashion::read_split(folder, "train"), {.batch_size = 64, .shuffle = true});
  const auto held_out = fulmen::tensor_loader(fashion::read_split(folder, "t10k"), {.batch_size = 500});

  // Two dense epochs, then six rounds that each leave an epoch to recover in.
  constexpr int rounds = 6;
  fulmen::seed_everything(0);
  Mlp model;
  fulmen::Trainer trainer(
      {.enable_model_summary = false, .enable_progress_bar = false, .max_epochs = rounds + 2});
  const auto& pruning = trainer.add<fulmen::ModelPruning>({
      .amount = 1 - std::pow(0.1, 1.0 / rounds),
      .apply_pruning = [](std::int64_t epoch) { return epoch >= 1 && epoch <= rounds; },
      .parameter_names = {"weight"},
      .use_lottery_ticket_hypothesis = false,
  });
  std::cout << "Epoch  Sparsity  Accuracy\n" << std::fixed << std::setprecision(1);
  trainer.add<fulmen::LambdaCallback>({.on_validation_end = [&](fulmen::Context& ctx) {
    if (ctx.sanity_checking()) return;
    std::cout << std::setw(5) << ctx.current_epoch() + 1 << std::setw(9) << 100 * pruning.sparsity() << '%'
              << std::setw(9) << 100 * ctx.callback_metrics().at("val_acc") << "%\n";
  }});
  trainer.fit(model, train, held_out);
  std::cout << '\n' << pruning.report();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
