// device_checks ACCELERATOR CHECK: one check of training on a device. It needs no test framework, so that it
// builds on a GPU machine that has little else. Each check has a process of its own, since ranks can only be
// forked before the device is first used.
#include "compute/device_checks/checks.h"

#include <iostream>
#include <unistd.h>

#include <c10/util/ScopeExit.h>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/core/seed.h>

namespace fulmen::testing {

TrainerOptions on(const AcceleratorChoice& accelerator, TrainerOptions options) {
  options.accelerator = accelerator;
  if (!options.max_steps) options.max_epochs = 2;
  return logged(std::move(options));
}

void require_near(const Net& model, const FitResult& fit, const Net& wanted, const FitResult& expected) {
  constexpr double tolerance = 1e-4;
  require(model.fc1->weight.is_cpu(), "the model is back on the CPU");
  require(distance(model, wanted) < tolerance,
          detail::concat("the weights differ by ", distance(model, wanted)));
  for (const auto& [name, value] : expected.metrics) {
    require(std::abs(fit.metrics.at(name) - value) < tolerance,
            detail::concat(name, ' ', fit.metrics.at(name), " is ", value));
  }
}

void require_match(const AcceleratorChoice& accelerator, int ranks, TrainerOptions options,
                   const Shape& shape, const std::function<void(Trainer&)>& equip) {
  std::array<Net, 2> models;
  std::array<FitResult, 2> fits;
  for (std::size_t i = 0; i < 2; ++i) {
    seed_cpu(0);  // Or the second fit would shuffle in another order.
    shape(models.at(i));
    options.devices = i == 0 ? ranks : 1;
    options.strategy = ranks > 1 ? Strategy::ddp_spawn : Strategy::ddp;
    Trainer trainer(on(i == 0 ? accelerator : "cpu", options));
    if (equip) equip(trainer);
    const auto data = loader_of(51, {.batch_size = i == 0 ? 8 / ranks : 8, .shuffle = true});
    fits.at(i) = trainer.fit(models.at(i), data, data);
  }
  require_near(models[0], fits[0], models[1], fits[1]);
}

void log_widely(Net& model) {
  model.step = [&model](const Example& batch, Context& ctx) {
    const torch::Tensor guess = model.forward(batch.data);
    torch::Tensor loss = torch::mse_loss(guess, batch.target);
    ctx.log("loss", loss, {.on_epoch = true});
    ctx.log("least", guess.min(), {.reduce_fx = Reduce::min});
    ctx.log("most", guess.max(), {.reduce_fx = Reduce::max});
    ctx.log("samples", static_cast<double>(ctx.batch_size()), {.reduce_fx = Reduce::sum});
    ctx.log("accuracy", accuracy(guess, batch.target.argmax(1)));
    ctx.log("f1", f1_score(guess, batch.target.argmax(1)));
    ctx.log("r2", r2_score(guess, batch.target));
    return loss;
  };
}

void forbid_waits(Trainer& trainer) {
  const auto before = std::make_shared<int>();
  trainer.add<LambdaCallback>({.on_train_batch_end = [before](Context& ctx) {
    if (ctx.global_step() == 2) *before = waits_so_far();
    if (ctx.global_step() != 19) return;
    require(waits_so_far() == *before,
            detail::concat("17 steps waited ", waits_so_far() - *before, " times"));
    ctx.callback_metrics();
    require(waits_so_far() > *before, "reading a value counts as a wait");
  }});
}

void require_no_waits(const std::string& name, int ranks, const Loader<Example>& data) {
  Net model;
  log_widely(model);
  use<torch::optim::Adam>(model);
  model.register_buffer("shared", torch::ones({2}));
  Trainer trainer(on(rig_for(name), {.devices = ranks, .gradient_clip_val = 0.5, .max_steps = 20}));
  trainer.add<EMAWeightAveraging>();
  forbid_waits(trainer);
  trainer.fit(model, data);
}

void require_error(const std::string& part, const std::function<void()>& work) {
  const std::string message = error_of(work);
  require(message.find(part) != std::string::npos,
          detail::concat("the error lacks \"", part, "\": ", message));
}

}  // namespace fulmen::testing

int main(int argc, char** argv) try {
  using namespace fulmen::testing;
  Checks checks = one_device_checks();
  checks.merge(rank_checks());
  checks.merge(frontend_checks());
  checks.merge(pretend_checks());
  checks.merge(tpu_checks());
  if (argc != 3 || !checks.contains(argv[2])) throw fulmen::Error("usage: device_checks ACCELERATOR CHECK");
  const std::string accelerator = argv[1];
  if (accelerator == "pretend") load_pretend_backend();

  const fs::path folder = fs::temp_directory_path() / ("fulmen-check-" + std::to_string(getpid()));
  fs::create_directory(folder);
  fs::current_path(folder);
  const auto clean_up = c10::make_scope_exit([&] { fs::remove_all(folder); });
  at::set_num_threads(1);
  fulmen::seed_cpu(0);
  checks.at(argv[2])(accelerator);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
