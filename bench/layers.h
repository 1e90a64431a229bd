#pragma once

#include <string_view>

#include <torch/nn.h>

/// The benchmark's models: tiny, mlp and cnn.
inline torch::nn::Sequential make_layers(std::string_view name) {
  namespace nn = torch::nn;
  // NOLINTBEGIN(*-return-braced-init-list): the constructor is explicit.
  if (name == "tiny") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 32), nn::ReLU(), nn::Linear(32, 10));
  }
  if (name == "mlp") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 128), nn::ReLU(),
                          nn::Linear(128, 10));
  }
  const auto convolution = [](int from, int to) {
    return nn::Conv2d(nn::Conv2dOptions(from, to, 3).padding(1));
  };
  return nn::Sequential(convolution(1, 16), nn::ReLU(), nn::MaxPool2d(2), convolution(16, 32), nn::ReLU(),
                        nn::MaxPool2d(2), nn::Flatten(), nn::Linear(32 * 7 * 7, 128), nn::ReLU(),
                        nn::Linear(128, 10));
  // NOLINTEND(*-return-braced-init-list)
}
