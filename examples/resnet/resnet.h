#pragma once

#include <fulmen/fulmen.h>

namespace resnet {

namespace nn = torch::nn;

inline nn::Conv2d convolution(int from, int to, int size, int stride) {
  nn::Conv2d layer(nn::Conv2dOptions(from, to, size).stride(stride).padding(size / 2).bias(false));
  return layer;
}

// The modules have the names that the file gives them.
struct Block : nn::Module {
  Block(int from, int to)
      : conv1(register_module("conv1", convolution(from, to, 3, to / from))),
        bn1(register_module("bn1", nn::BatchNorm2d(to))),
        conv2(register_module("conv2", convolution(to, to, 3, 1))),
        bn2(register_module("bn2", nn::BatchNorm2d(to))) {
    if (from != to) {
      downsample =
          register_module("downsample", nn::Sequential(convolution(from, to, 1, 2), nn::BatchNorm2d(to)));
    }
  }

  torch::Tensor forward(const torch::Tensor& x) {
    return (bn2(conv2(bn1(conv1(x)).relu())) + (downsample ? downsample->forward(x) : x)).relu();
  }

  nn::Conv2d conv1;
  nn::BatchNorm2d bn1;
  nn::Conv2d conv2;
  nn::BatchNorm2d bn2;
  nn::Sequential downsample = nullptr;
};

struct ResNet18 : nn::Module {
  ResNet18() {
    for (int width = 64; width <= 512; width *= 2) {
      const nn::Sequential layer(Block(std::max(width / 2, 64), width), Block(width, width));
      layers.emplace_back(register_module("layer" + std::to_string(layers.size() + 1), layer.ptr()));
    }
  }

  torch::Tensor features(const torch::Tensor& images) {
    torch::Tensor x = torch::max_pool2d(bn1(conv1(images)).relu(), 3, 2, 1);
    for (nn::Sequential& layer : layers) x = layer->forward(x);
    return x.mean({2, 3});
  }

  nn::Conv2d conv1 = register_module("conv1", convolution(3, 64, 7, 2));
  nn::BatchNorm2d bn1 = register_module("bn1", nn::BatchNorm2d(64));
  std::vector<nn::Sequential> layers;
  nn::Linear fc = register_module("fc", nn::Linear(512, 1000));
};

struct Classifier : fulmen::Model<> {
  std::shared_ptr<ResNet18> backbone = register_module("backbone", std::make_shared<ResNet18>());
  nn::Linear head = register_module("head", nn::Linear(512, 10));

  torch::Tensor forward(const torch::Tensor& grey) {
    return head(
        backbone->features(torch::upsample_bilinear2d(grey, {56, 56}, false).expand({-1, 3, -1, -1})));
  }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor loss = nn::functional::cross_entropy(forward(batch.data), batch.target);
    ctx.log("train_loss", loss, {.prog_bar = true});
    return loss;
  }

  void validation_step(const Batch& batch, fulmen::Context& ctx) override {
    ctx.log("val_acc", fulmen::accuracy(forward(batch.data), batch.target), {.prog_bar = true});
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::AdamW(parameters(), 2e-3);
  }
};

}  // namespace resnet
