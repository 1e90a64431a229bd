// Every 10,000 steps, rank 0 alone changes part of the model while the others wait.
#include "toy.h"

namespace {

void story(fulmen::TrainerOptions options) {
  options.enable_checkpointing = false;
  options.max_steps = 20'000;
  toy::Classifier model;
  fulmen::Trainer trainer(options);

  const auto clear_bias = [&model](fulmen::Context& ctx) {
    const torch::NoGradGuard no_grad;
    model.head->bias.zero_();
    std::cout << "step " << ctx.global_step() << ": rank " << ctx.rank() << " clears the bias\n";
  };
  trainer.add<fulmen::EveryNSteps>({.action = clear_bias, .rank_zero_only = true, .steps = 10'000});
  trainer.add<fulmen::LambdaCallback>({.on_train_end = [&model](fulmen::Context& ctx) {
    const double largest = ctx.all_reduce(model.head->bias.abs().max().item<double>(), fulmen::Reduce::max);
    if (ctx.is_global_zero()) std::cout << "largest bias on any rank: " << largest << '\n';
  }});
  trainer.fit(model, toy::quadrants(16'000));
}

}  // namespace

int main(int argc, char** argv) {
  return toy::run(argc, argv, story);
}
