#pragma once

#include <string_view>

#include <torch/nn.h>

/// A pre-norm transformer block of width 128.
struct BlockImpl : torch::nn::Module {
  torch::nn::LayerNorm norm1 = register_module("norm1", torch::nn::LayerNorm(std::vector<std::int64_t>{128}));
  torch::nn::Linear qkv = register_module("qkv", torch::nn::Linear(128, 3 * 128));
  torch::nn::Linear mix = register_module("mix", torch::nn::Linear(128, 128));
  torch::nn::LayerNorm norm2 = register_module("norm2", torch::nn::LayerNorm(std::vector<std::int64_t>{128}));
  torch::nn::Linear up = register_module("up", torch::nn::Linear(128, 512));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(512, 128));

  torch::Tensor forward(torch::Tensor x) {
    const auto heads = qkv(norm1(x)).view({x.size(0), x.size(1), 3, 4, 32}).permute({2, 0, 3, 1, 4}).unbind();
    x = x + mix(at::scaled_dot_product_attention(heads[0], heads[1], heads[2]).transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }
};
TORCH_MODULE(Block);

/// The benchmark's models: tiny, deep, mlp, cnn and attention.
inline torch::nn::Sequential make_layers(std::string_view name) {
  namespace nn = torch::nn;
  // NOLINTBEGIN(*-return-braced-init-list): the constructor is explicit.
  if (name == "tiny") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 32), nn::ReLU(), nn::Linear(32, 10));
  }
  if (name == "deep") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(),
                          nn::Linear(64, 64), nn::Tanh(), nn::Linear(64, 64), nn::Tanh(), nn::Linear(64, 10));
  }
  if (name == "mlp") {
    return nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 128), nn::ReLU(),
                          nn::Linear(128, 10));
  }
  if (name == "attention") {
    return nn::Sequential(nn::Flatten(nn::FlattenOptions().end_dim(2)), nn::Linear(28, 128), Block(), Block(),
                          nn::Flatten(), nn::Linear(28 * 128, 10));
  }
  const auto convolution = [](int from, int to) {
    return nn::Conv2d(nn::Conv2dOptions(from, to, 3).padding(1));
  };
  return nn::Sequential(convolution(1, 16), nn::ReLU(), nn::MaxPool2d(2), convolution(16, 32), nn::ReLU(),
                        nn::MaxPool2d(2), nn::Flatten(), nn::Linear(32 * 7 * 7, 128), nn::ReLU(),
                        nn::Linear(128, 10));
  // NOLINTEND(*-return-braced-init-list)
}
