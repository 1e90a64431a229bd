// Trains a small CNN on Fashion-MNIST with two processes, and tests its best checkpoint. Try --help.
#include <iomanip>
#include <iostream>

#include <fulmen/cli/cli.h>

#include "fashion_mnist/dataset.h"

namespace {

namespace nn = torch::nn;

class Classifier : public fulmen::Model<> {
 public:
  struct Options {
    double dropout = 0.1;
    std::int64_t hidden = 128;
    double lr = 5e-3;
    FULMEN_FIELDS(dropout, hidden, lr)
  };

  explicit Classifier(const Options& options) : lr_(options.lr) {
    save_hyperparameters(options);
    features_ =
        register_module("features", nn::Sequential(nn::Conv2d(1, 16, 3), nn::MaxPool2d(2), nn::ReLU(),
                                                   nn::Conv2d(16, 32, 3), nn::MaxPool2d(2), nn::ReLU()));
    head_ = register_module("head",
                            nn::Sequential(nn::Flatten(), nn::Linear(32 * 5 * 5, options.hidden), nn::ReLU(),
                                           nn::Dropout(options.dropout), nn::Linear(options.hidden, 10)));
  }

  torch::Tensor forward(const torch::Tensor& images) { return head_->forward(features_->forward(images)); }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    const torch::Tensor scores = forward(batch.data);
    torch::Tensor loss = nn::functional::cross_entropy(scores, batch.target);
    ctx.log("train_loss", loss, {.prog_bar = true});
    ctx.log("train_acc", fulmen::accuracy(scores, batch.target));
    return loss;
  }

  void validation_step(const Batch& batch, fulmen::Context& ctx) override {
    const torch::Tensor scores = forward(batch.data);
    ctx.log("val_loss", nn::functional::cross_entropy(scores, batch.target));
    ctx.log("val_acc", fulmen::accuracy(scores, batch.target), {.prog_bar = true});
  }

  void test_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.log("test_acc", fulmen::accuracy(forward(batch.data), batch.target));
  }

  void predict_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.collect("class", forward(batch.data).argmax(1));
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& ctx) override {
    const std::int64_t steps = std::max<std::int64_t>(ctx.estimated_stepping_batches(), 1);
    return {torch::optim::AdamW(parameters()), fulmen::OneCycleLR({.max_lr = lr_, .total_steps = steps})};
  }

 private:
  double lr_;
  nn::Sequential features_;
  nn::Sequential head_;
};

class FashionMnist : public fulmen::DataModule<> {
 public:
  using Batch = torch::data::Example<>;

  struct Options {
    std::int64_t batch_size = 32;
    std::filesystem::path dir = fashion::bundled_data();
    FULMEN_FIELDS(batch_size, dir)
  };

  explicit FashionMnist(const Options& options)
      : train_and_val_(fulmen::random_split(load(options, "train"), {0.9, 0.1})),
        test_(load(options, "t10k")) {}

  fulmen::Loader<Batch> train_dataloader(fulmen::Context& /*ctx*/) override { return train_and_val_[0]; }
  fulmen::Loaders<Batch> val_dataloader(fulmen::Context& /*ctx*/) override { return train_and_val_[1]; }
  fulmen::Loaders<Batch> test_dataloader(fulmen::Context& /*ctx*/) override { return test_; }
  fulmen::Loaders<Batch> predict_dataloader(fulmen::Context& /*ctx*/) override { return test_; }

 private:
  static fulmen::Loader<Batch> load(const Options& options, const std::string& split) {
    return fulmen::tensor_loader(fashion::read_split(options.dir, split),
                                 {.batch_size = options.batch_size, .shuffle = true});
  }

  std::array<fulmen::Loader<Batch>, 2> train_and_val_;
  fulmen::Loader<Batch> test_;
};

constexpr const char* defaults = R"yaml(
seed: 0
trainer: {accelerator: cpu, channels_last: true, devices: 2, log_every_n_steps: 5, max_epochs: 3}
callbacks:
  ModelCheckpoint: {monitor: maximize(val_acc), save_last: true}
)yaml";

void report(const fulmen::cli::Results& results) {
  if (results.evaluation && results.evaluation->metrics.contains("test_acc")) {
    std::cout << "Test accuracy: " << std::fixed << std::setprecision(2)
              << 100 * results.evaluation->metrics.at("test_acc") << "%\n";
  }
  if (results.fit) std::cout << "Run folder: " << results.fit->log_dir.string() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return fulmen::cli::run<Classifier, FashionMnist>(
      argc, argv,
      {.default_commands = {fulmen::Stage::fit, fulmen::Stage::test},
       .defaults = defaults,
       .description = "Trains a small CNN on Fashion-MNIST. With no command, it fits and then tests.",
       .report = report});
}
