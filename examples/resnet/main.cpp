// Finetunes ResNet-18 on Fashion-MNIST, from the model.safetensors of timm/resnet18.a1_in1k on Hugging Face.
//
//   resnet WEIGHTS [DATA_FOLDER]
#include <iostream>

#include "fashion_mnist/dataset.h"
#include "resnet.h"

namespace {

/// Writes the ImageNet scores of a fixed pattern, to compare with PyTorch's.
void write_probe(resnet::ResNet18& network, const std::filesystem::path& path) {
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
  resnet::Classifier model;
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
  fulmen::save_exported(
      model, [&](const torch::Tensor& x) { return model.forward(x); }, (*val.epoch().begin()).data,
      fit.log_dir / "resnet.pt2");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
