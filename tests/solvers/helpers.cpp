// What the tests' programs have in C++. All of them train block.pt2 on the numbers of `wave`.
#include <fulmen/c/model.h>

namespace {

torch::Tensor waves(std::int64_t samples, std::int64_t width, std::int64_t round) {
  const torch::Tensor sum =
      (7 * torch::arange(width)) + (13 * torch::arange(samples).unsqueeze(1)) + (5 * round);
  return ((sum % 17) - 8) / 8;
}

struct Block : fulmen::Model<> {
  Block() {
    for (const auto& child : net->named_children()) register_module(child.key(), *child);
  }
  torch::Tensor training_step(const Batch& batch, fulmen::Context& /*ctx*/) override {
    return torch::mse_loss(net->forward(batch.data), batch.target);
  }
  fulmen::Optimizers configure_optimizers(fulmen::Context& /*ctx*/) override {
    return torch::optim::Adam(parameters(), 0.01);
  }
  std::shared_ptr<fulmen::ExportedModule> net =
      fulmen::load_exported("block.pt2", {.derive_evaluation = true});
};

}  // namespace

extern "C" const fulmen_model* own_model() {
  return fulmen::c::model<Block>();
}

extern "C" void train_in_cpp(const fulmen::Communicator& ranks, const char* file) {
  fulmen::seed_everything(0);
  Block model;
  fulmen::Trainer trainer({.accelerator = "cpu", .communicator = ranks, .enable_progress_bar = false});
  auto stepper = trainer.stepper(model);
  const std::int64_t samples = 6 + trainer.rank();
  for (int round = 0; round < 20; ++round) stepper.step({waves(samples, 4, round), waves(samples, 8, round)});
  stepper.save_checkpoint(file);
  stepper.finish();
}
