// PPO on a cart-pole, in a loop that the program owns. Stop it at any time, and the same command goes on
// exactly.
//
//   ppo [MAX_STEPS]
#include <iostream>

#include "agent.h"

int main(int argc, char** argv) try {
  fulmen::seed_everything(0);
  at::set_num_threads(1);
  ppo::Agent agent;
  fulmen::Trainer trainer({.accelerator = "cpu",
                           .gradient_clip_val = 0.5,
                           .max_steps = argc > 1 ? std::stoll(argv[1]) : 30'000,
                           .run_name = "ppo"});
  trainer.add<fulmen::ModelCheckpoint>({.every_n_train_steps = 1000, .save_last = true});

  auto stepper = trainer.stepper(agent, {.ckpt_path = "last"});
  while (!stepper.should_stop()) stepper.step(agent.next_batch());
  const fulmen::FitResult fit = stepper.finish();
  fulmen::save_exported(
      agent, [&](const torch::Tensor& states) { return agent.judge(states); }, torch::zeros({1, 4}),
      fit.log_dir / "agent.pt2");
  std::cout << "Mean return " << agent.mean_return() << " after " << fit.global_step << " steps\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
