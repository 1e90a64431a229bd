// Saves every 10 steps, with the training loss in the file's name, and keeps the three lowest: once with
// ModelCheckpoint, and once with a callback of one's own.
#include <map>

#include "toy.h"

namespace {

class KeepLowest : public fulmen::Callback {
 public:
  KeepLowest() { register_state("kept", kept); }

  void on_train_batch_end(fulmen::Context& ctx) override {
    if (ctx.global_step() % 10 != 0) return;
    const double loss =
        ctx.callback_metrics().at("train_loss");  // That of all ranks, so all take the same path.
    const std::string name = std::to_string(ctx.global_step()) + "-" + std::to_string(loss) + ".ckpt";
    kept[loss] = ctx.save_checkpoint(ctx.log_dir() / "own" / name);
    if (kept.size() <= 3) return;
    const auto worst = std::prev(kept.end());
    if (ctx.is_global_zero()) std::filesystem::remove(worst->second);
    kept.erase(worst);
  }

  std::map<double, std::filesystem::path> kept;
};

void story(fulmen::TrainerOptions options) {
  options.max_steps = 100;
  toy::Classifier model;
  fulmen::Trainer trainer(options);
  const auto& own = trainer.add<KeepLowest>();
  const auto& built_in = trainer.add<fulmen::ModelCheckpoint>({.every_n_train_steps = 10,
                                                               .filename = "{step}-{train_loss:.6f}",
                                                               .monitor = fulmen::minimize("train_loss"),
                                                               .save_top_k = 3});
  trainer.fit(model, toy::quadrants(500));

  if (!trainer.is_global_zero()) return;
  for (const auto& [path, loss] : built_in.best_k_models()) std::cout << path.string() << '\n';
  for (const auto& [loss, path] : own.kept) std::cout << path.string() << '\n';
}

}  // namespace

int main(int argc, char** argv) {
  return toy::run(argc, argv, story);
}
