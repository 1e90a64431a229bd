// A small GPT that learns the bytes of a text file, on two ranks.
//
//   gpt FILE [STEPS]
#include <iostream>

#include <fulmen/fulmen.h>

namespace {

namespace nn = torch::nn;

constexpr std::int64_t context = 48;
constexpr std::int64_t width = 64;
constexpr std::int64_t heads = 4;

struct Block : nn::Module {
  nn::LayerNorm norm = register_module("norm", nn::LayerNorm(nn::LayerNormOptions({width})));
  nn::Linear project = register_module("project", nn::Linear(width, 3 * width));
  nn::Linear merge = register_module("merge", nn::Linear(width, width));
  nn::Sequential mlp = register_module(
      "mlp", nn::Sequential(nn::LayerNorm(nn::LayerNormOptions({width})), nn::Linear(width, 4 * width),
                            nn::GELU(), nn::Linear(4 * width, width)));

  torch::Tensor forward(torch::Tensor x) {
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
  nn::Sequential layers = register_module(
      "layers",
      nn::Sequential(Block(), Block(), nn::LayerNorm(nn::LayerNormOptions({width})), nn::Linear(width, 256)));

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

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw fulmen::Error("usage: gpt FILE [STEPS]");
  fulmen::seed_everything(0);
  const auto passages = fulmen::token_loader(argv[1], {.dtype = torch::kByte, .length = context, .stride = 1},
                                             {.batch_size = 8, .shuffle = true});
  const torch::Tensor prompt = (*passages.epoch().begin()).data[0];

  Gpt model;
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .accumulate_grad_batches = 2,
                           .devices = 2,
                           .gradient_clip_val = 1,
                           .max_steps = argc > 2 ? std::stoll(argv[2]) : 2000});
  const auto show = [&](fulmen::Context& ctx) {
    std::cout << "\nStep " << ctx.global_step() << ": " << model.sample(prompt, 70) << '\n';
  };
  trainer.add<fulmen::EveryNSteps>({.action = show, .rank_zero_only = true, .steps = 100});
  trainer.fit(model, passages);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
