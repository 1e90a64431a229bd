// A small GPT that learns the bytes of a text file, on two ranks.
//
//   gpt FILE [STEPS]
#include <iostream>

#include "gpt.h"

int main(int argc, char** argv) try {
  if (argc < 2) throw fulmen::Error("usage: gpt FILE [STEPS]");
  fulmen::seed_everything(0);
  const auto passages =
      fulmen::token_loader(argv[1], {.dtype = torch::kByte, .length = gpt::context, .stride = 1},
                           {.batch_size = 8, .shuffle = true});
  const torch::Tensor prompt = (*passages.epoch().begin()).data[0];

  gpt::Gpt model;
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .accumulate_grad_batches = 2,
                           .devices = 2,
                           .gradient_clip_val = 1,
                           .max_steps = argc > 2 ? std::stoll(argv[2]) : 2000});
  const auto show = [&](fulmen::Context& ctx) {
    std::cout << "\nStep " << ctx.global_step() << ": " << model.sample(prompt, 70) << '\n';
  };
  trainer.add<fulmen::EveryNSteps>({.action = show, .rank_zero_only = true, .steps = 100});
  const fulmen::FitResult fit = trainer.fit(model, passages);
  if (!trainer.is_global_zero()) return 0;
  fulmen::save_exported(
      model, [&](const torch::Tensor& bytes) { return model.forward(bytes); }, prompt.unsqueeze(0),
      fit.log_dir / "gpt.pt2");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
