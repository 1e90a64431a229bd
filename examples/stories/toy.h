#pragma once

#include <iostream>
#include <string_view>

#include <fulmen/fulmen.h>

// What the four stories share: a small task, a model for it, and `main`. Each program takes "ddp" or
// "ddp_spawn".
namespace toy {

/// Points, and the quadrant that each lies in.
inline auto quadrants(std::int64_t count) {
  const torch::Tensor points = torch::randn({count, 2});
  const torch::Tensor quadrant = (points.select(1, 0).gt(0) * 2) + points.select(1, 1).gt(0);
  return fulmen::tensor_loader(points, quadrant, {.batch_size = 8, .shuffle = true});
}

struct Classifier : fulmen::Model<> {
  explicit Classifier(double rate = 0.1) : lr(rate) {}

  double lr;
  torch::nn::ModuleList body = register_module("body", torch::nn::ModuleList());
  torch::nn::Linear head = register_module("head", torch::nn::Linear(2, 4));

  torch::Tensor forward(torch::Tensor x) {
    for (const auto& layer : *body) x = x + (0.1 * layer->as<torch::nn::Linear>()->forward(x).tanh());
    return head(x);
  }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor loss = torch::nn::functional::cross_entropy(forward(batch.data), batch.target);
    ctx.log("train_loss", loss);
    return loss;
  }

  void validation_step(const Batch& batch, fulmen::Context& ctx) override {
    const torch::Tensor scores = forward(batch.data);
    ctx.log("val_acc", fulmen::accuracy(scores, batch.target));
    ctx.collect("guess", scores.argmax(1));
  }

  void test_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.collect("guess", forward(batch.data).argmax(1));
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::SGD(parameters(), lr);
  }
};

/// Calls `story` with the options of a quiet job on two ranks.
inline int run(int argc, char** argv, void (*story)(fulmen::TrainerOptions)) {
  const std::string_view strategy = argc > 1 ? argv[1] : "ddp";
  try {
    if (strategy != "ddp" && strategy != "ddp_spawn") {
      throw fulmen::Error("the argument is ", strategy, "; it must be ddp or ddp_spawn");
    }
    fulmen::seed_everything(0);
    fulmen::set_message_level(fulmen::MessageLevel::warning);
    story({.accelerator = "cpu",
           .devices = 2,
           .enable_model_summary = false,
           .enable_progress_bar = false,
           .strategy = strategy == "ddp" ? fulmen::Strategy::ddp : fulmen::Strategy::ddp_spawn});
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

}  // namespace toy
