// Fits, grows the model, and fits again, ten times. Under ddp every rank runs this loop, and under ddp_spawn
// the caller alone.
#include "toy.h"

namespace {

void story(fulmen::TrainerOptions options) {
  options.max_epochs = 1;
  const auto [train, val, test] = fulmen::random_split(toy::quadrants(500), {0.6, 0.2, 0.2});
  toy::Classifier model;
  fulmen::Trainer trainer(options);

  for (int round = 1; round <= 10; ++round) {
    const fulmen::FitResult fit = trainer.fit(model, train, val);
    const fulmen::EvalResult tested = trainer.test(model, test);
    if (trainer.is_global_zero()) {
      std::cout << "round " << round << ": " << model.body->size() << " layers, val_acc "
                << fit.metrics.at("val_acc") << ", " << fit.outputs.at("guess").numel() << " validation and "
                << tested.outputs.at("guess").numel() << " test guesses\n";
    }
    model.body->push_back(torch::nn::Linear(2, 2));
  }
}

}  // namespace

int main(int argc, char** argv) {
  return toy::run(argc, argv, story);
}
