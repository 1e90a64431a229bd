// A GAN on Fashion-MNIST, with two optimizers under manual optimization. TensorBoard shows its pictures.
//
//   gan [DATA_FOLDER]
#include <iostream>

#include <fulmen/fulmen.h>

#include "fashion_mnist/dataset.h"

namespace {

namespace nn = torch::nn;

constexpr std::int64_t noise_size = 32;

struct Gan : fulmen::Model<torch::Tensor> {
  Gan() { automatic_optimization = false; }

  nn::Sequential artist =
      register_module("artist", nn::Sequential(nn::Linear(noise_size, 256), nn::BatchNorm1d(256), nn::ReLU(),
                                               nn::Linear(256, 784), nn::Tanh()));
  nn::Sequential critic =
      register_module("critic", nn::Sequential(nn::Linear(784, 128), nn::LeakyReLU(), nn::Linear(128, 1)));

  torch::Tensor paint(std::int64_t count) {
    return artist->forward(torch::randn({count, noise_size}, parameters().front().device()));
  }

  torch::Tensor training_step(const Batch& real, fulmen::Context& ctx) override {
    const auto improve = [&](std::size_t which, const char* name, const torch::Tensor& loss) {
      ctx.optimizers()[which].zero_grad();
      ctx.backward(loss);
      ctx.step(ctx.optimizers()[which]);
      ctx.log(name, loss, {.prog_bar = true});
    };
    const torch::Tensor fake = paint(real.size(0));
    improve(
        0, "critic_loss",
        (torch::softplus(-critic->forward(real)) + torch::softplus(critic->forward(fake.detach()))).mean());
    improve(1, "artist_loss", torch::softplus(-critic->forward(fake)).mean());
    return {};
  }

  void on_train_epoch_end(fulmen::Context& ctx) override {
    const torch::NoGradGuard no_grad;
    ctx.log_image("samples",
                  ((paint(32) + 1) / 2).view({4, 8, 28, 28}).transpose(1, 2).reshape({4L * 28, 8L * 28}));
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    const auto options = torch::optim::AdamOptions(1e-3).betas({0.5, 0.999});
    return {torch::optim::Adam(critic->parameters(), options),
            torch::optim::Adam(artist->parameters(), options)};
  }
};

}  // namespace

int main(int argc, char** argv) try {
  torch::Tensor images =
      fashion::read_split(argc > 1 ? argv[1] : fashion::bundled_data(), "train").data.flatten(1);
  images = (2 * (images - images.min()) / (images.max() - images.min())) - 1;

  fulmen::seed_everything(0);
  Gan model;
  const auto mean_error = [&] {
    return (model.paint(1000).mean(0) - images.mean(0)).abs().mean().item<double>();
  };
  const double before = mean_error();
  fulmen::Trainer({.max_epochs = 10})
      .fit(model, fulmen::tensor_loader(images, {.batch_size = 64, .drop_last = true, .shuffle = true}));
  std::cout << "The mean picture's error went from " << before << " to " << mean_error() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
