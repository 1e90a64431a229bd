// Finetunes ResNet-18 on Fashion-MNIST, from the model.safetensors of timm/resnet18.a1_in1k on Hugging Face.
//
//   resnet WEIGHTS [DATA_FOLDER]
#include <iostream>

#include <fulmen/fulmen.h>

#include "fashion_mnist/dataset.h"

namespace {

namespace nn = torch::nn;

nn::Conv2d convolution(int from, int to, int size, int stride) {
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

/// Writes the ImageNet scores of a fixed pattern, to compare with PyTorch's.
void write_probe(ResNet18& network, const std::filesystem::path& path) {
  const torch::NoGradGuard no_grad;
  const torch::Tensor pattern = (torch::arange(3 * 224 * 224) % 97 / 48.0 - 1).view({1, 3, 224, 224});
  network.eval();
  fulmen::write_checkpoint(network.fc(network.features(pattern)), path);
  network.train();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw fulmen::Error("usage: resnet WEIGHTS [DATA_FOLDER]");
  fulmen::seed_everything(0);
  Classifier model;
  fulmen::load_weights(*model.backbone, argv[1]);
  write_probe(*model.backbone, "runs/resnet-probe.pt");

  const std::filesystem::path folder = argc > 2 ? argv[2] : fashion::bundled_data();
  const auto train =
      fulmen::tensor_loader(fashion::read_split(folder, "train"), {.batch_size = 64, .shuffle = true});
  const auto val = fulmen::tensor_loader(fashion::read_split(folder, "t10k"), {.batch_size = 256});

  // The first epoch trains the new head, and the second all of the network.
  fulmen::Trainer trainer({.channels_last = true, .max_epochs = 2});
  trainer.add<fulmen::BackboneFinetuning>(
      {.backbone_initial_ratio_lr = 0.25, .unfreeze_backbone_at_epoch = 1});
  const fulmen::FitResult fit = trainer.fit(model, train, val);
  std::cout << "Accuracy: " << 100 * fit.metrics.at("val_acc") << "%\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
