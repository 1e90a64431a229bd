// A function trains a model and returns the validation accuracy of its best epoch, for a search to compare.
#include "toy.h"

namespace {

void story(fulmen::TrainerOptions options) {
  options.max_epochs = 5;
  const auto [train, val] = fulmen::random_split(toy::quadrants(500), {0.8, 0.2});
  fulmen::Trainer trainer(options);
  trainer.add<fulmen::ModelCheckpoint>({.monitor = fulmen::maximize("val_acc")});

  const auto score = [&](double lr) {
    toy::Classifier model(lr);
    const fulmen::FitResult fit = trainer.fit(model, train, val);
    return fit.best ? fit.best->score : 0;  // The same on every rank, and in the caller of ddp_spawn.
  };
  for (const double lr : {1e-4, 1e-2, 1.0}) {
    const double accuracy = score(lr);
    if (trainer.is_global_zero()) std::cout << "lr " << lr << ": " << accuracy << '\n';
  }
}

}  // namespace

int main(int argc, char** argv) {
  return toy::run(argc, argv, story);
}
