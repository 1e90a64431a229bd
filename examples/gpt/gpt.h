#pragma once

#include <fulmen/fulmen.h>

namespace gpt {

namespace nn = torch::nn;

inline constexpr std::int64_t context = 48;
inline constexpr std::int64_t width = 64;
inline constexpr std::int64_t heads = 4;

struct Block : nn::Module {
  explicit Block(bool saves_memory) : recomputes(saves_memory) {}

  /// Whether the backward pass computes the block's activations again, so that none need be kept.
  bool recomputes;
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  nn::Linear project = register_module("project", nn::Linear(width, 3 * width));
  nn::Linear merge = register_module("merge", nn::Linear(width, width));
  nn::Sequential mlp = register_module(
      "mlp", nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({width})), nn::Linear(width, 4 * width),
                            nn::GELU(), nn::Linear(4 * width, width)));

  torch::Tensor forward(const torch::Tensor& x) {
    return recomputes ? fulmen::recompute([this](const torch::Tensor& input) { return compute(input); }, x)
                      : compute(x);
  }

  torch::Tensor compute(torch::Tensor x) {
    const auto qkv = project(norm(x)).unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4}).unbind();
    const torch::Tensor attended =
        at::scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], {}, 0, /*is_causal=*/true);
    x = x + merge(attended.transpose(1, 2).flatten(2));
    return x + mlp->forward(x);
  }
};

struct Gpt : fulmen::Model<> {
  nn::Embedding embed = register_module("embed", nn::Embedding(256, width));
  torch::Tensor places = register_parameter("places", torch::zeros({context, width}));
  nn::Sequential layers = register_module("layers", nn::Sequential());

  explicit Gpt(int blocks = 2, bool recompute = false) {
    for (int i = 0; i < blocks; ++i) layers->push_back(Block(recompute));
    layers->push_back(nn::LayerNorm(nn::LayerNormOptions({width})));
    layers->push_back(nn::Linear(width, 256));
  }

  torch::Tensor forward(const torch::Tensor& bytes) {
    return layers->forward(embed(bytes) + places.slice(0, 0, bytes.size(1)));
  }

  torch::Tensor training_step(const Batch& batch, fulmen::Context& ctx) override {
    torch::Tensor loss =
        nn::functional::cross_entropy(forward(batch.data).flatten(0, 1), batch.target.flatten());
    ctx.log("train_loss", loss, {.prog_bar = true});
    return loss;
  }

  fulmen::Optimizers configure_optimizers(fulmen::Context& ctx) override {
    const std::int64_t steps = ctx.estimated_stepping_batches();
    return {torch::optim::AdamW(parameters(), 5e-3),
            fulmen::Warmup({.steps = (steps / 10) + 1}, fulmen::CosineAnnealingLR({.t_max = steps})),
            {.interval = fulmen::Interval::step}};
  }

  std::string sample(torch::Tensor bytes, int length) {
    const torch::NoGradGuard no_grad;
    std::string text;
    while (std::ssize(text) < length) {
      const torch::Tensor next =
          (forward(bytes.slice(0, -context).unsqueeze(0))[0][-1] / 0.7).softmax(0).multinomial(1);
      bytes = torch::cat({bytes, next});
      const int byte = next.item<int>();
      text += byte < ' ' ? ' ' : static_cast<char>(byte);
    }
    return text;
  }
};

}  // namespace gpt
