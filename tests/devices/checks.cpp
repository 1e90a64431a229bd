// device_checks ACCELERATOR CHECK: one check of training on a device. It needs only LibTorch, so that it
// builds on a GPU machine that has nothing else. Each check has a process of its own, since ranks can only be
// forked before the device is first used.
#include <iostream>
#include <unistd.h>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include "devices/rigs.h"

namespace fulmen::testing {
namespace {

using Shape = std::function<void(Net&)>;

TrainerOptions on(const AcceleratorChoice& accelerator, TrainerOptions options) {
  options.accelerator = accelerator;
  if (!options.max_steps) options.max_epochs = 2;
  return logged(std::move(options));
}

void require_near(const Net& model, const FitResult& fit, const Net& wanted, const FitResult& expected,
                  double tolerance = 1e-4) {
  require(model.fc1->weight.is_cpu(), "the model is back on the CPU");
  require(distance(model, wanted) < tolerance,
          detail::concat("the weights differ by ", distance(model, wanted)));
  for (const auto& [name, value] : expected.metrics) {
    require(std::abs(fit.metrics.at(name) - value) < tolerance,
            detail::concat(name, ' ', fit.metrics.at(name), " is ", value));
  }
}

/// Trains on `ranks` devices, and then in one process on the CPU.
void require_match(const AcceleratorChoice& accelerator, int ranks, TrainerOptions options,
                   const Shape& shape, const std::function<void(Trainer&)>& equip = {},
                   double tolerance = 1e-4) {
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
  require_near(models[0], fits[0], models[1], fits[1], tolerance);
}

template <class Optimizer>
void use(Net& model) {
  model.optimizers = [&model](Context&) { return Optimizer(model.parameters(), 0.01); };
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
    ctx.log("r2", r2_score(guess.flatten(), batch.target.flatten()));
    return loss;
  };
}

void check_optimizers(const std::string& name) {
  for (const bool fused : {true, false}) {
    for (const Shape& shape :
         {Shape(log_widely), Shape(use<torch::optim::Adam>), Shape(use<torch::optim::AdamW>)}) {
      require_match(name, 1,
                    {.accumulate_grad_batches = 2, .fused_optimizers = fused, .gradient_clip_val = 0.5},
                    shape);
    }
  }
  require_match(name, 1, {.accumulate_grad_batches = 2, .compile = true}, use<torch::optim::Adam>);
}

void check_toolbox(const std::string& name) {
  require_match(name, 1, {}, log_widely, [](Trainer& trainer) {
    trainer.add<EMAWeightAveraging>();
    trainer.add<ModelPruning>({.amount = 0.25});
    trainer.add<SpikeDetection>();
    trainer.add<EarlyStopping>({.monitor = minimize("val_loss")});
  });
}

void check_precision(const std::string& name) {
  for (const auto& [precision, type] :
       {std::pair(Precision::bf16_mixed, at::kBFloat16), std::pair(Precision::fp16_mixed, at::kHalf)}) {
    Net model;
    model.between = [wanted = type](const torch::Tensor& hidden) {
      require(hidden.scalar_type() == wanted, "the step runs under autocast");
      return hidden;
    };
    const auto before = Net().loss(samples(64)).item<double>();
    const FitResult fit =
        Trainer(on(name, {.precision = precision})).fit(model, loader_of(64), loader_of(64));
    require(fit.metrics.at("val_loss") < before / 3, "the loss falls");
    require(model.fc1->weight.scalar_type() == at::kFloat, "the weights stay float32");
  }
}

void check_resident_data(const std::string& name) {
  const at::Device device(name + ":0");
  const Example all = samples(51);
  const LoaderOptions options{.batch_size = 8, .num_workers = 2, .shuffle = true};
  const auto resident = tensor_loader(all.data.to(device), all.target.to(device), options);
  Net model;
  Net wanted;
  Trainer trainer(on(name, {}));
  seed_cpu(0);
  const FitResult fit = trainer.fit(model, resident, resident);
  seed_cpu(0);
  require_near(model, fit, wanted,
               Trainer(on("cpu", {})).fit(wanted, tensor_loader(all, options), tensor_loader(all, options)));
  require(trainer.predict(model, resident).outputs.at("y").allclose(wanted.forward(all.data), 0, 1e-4),
          "outputs are in order");
}

void check_exact_resume(const std::string& name) {
  const auto fit = [&](Net& model, int steps, const char* run, std::uint64_t seed) {
    seed_cpu(0);
    at::Generator(at::globalContext().defaultGenerator(at::Device(name + ":0"))).set_current_seed(seed);
    model.dropout = 0.3;
    use<torch::optim::Adam>(model);
    Trainer trainer(on(name, {.deterministic = true, .max_steps = steps, .run_name = run}));
    trainer.add<EMAWeightAveraging>();
    trainer.add<ModelPruning>({.amount = 0.1});
    log_widely(model);
    return trainer.fit(model, loader_of(20), loader_of(8), {.ckpt_path = "last"}).metrics;
  };
  std::array<Net, 4> models;
  const Metrics whole = fit(models[0], 12, "whole", 1);
  fit(models[1], 12, "other", 2);
  require(distance(models[1], models[0]) > 0, "dropout draws from the device's generator");
  fit(models[2], 7, "parts", 1);
  require(fit(models[3], 12, "parts", 2) == whole && distance(models[3], models[0]) == 0,
          "the resume is exact");
}

void check_recompute(const std::string& name) {
  std::array<Net, 2> models;
  for (Net& model : models) {
    seed_everything(0);
    const auto block =
        [norm = model.register_module("norm", torch::nn::BatchNorm1d(8))](const torch::Tensor& x) mutable {
          return torch::dropout(norm->forward(x), 0.3, norm->is_training());
        };
    model.between = block;
    if (&model == &models[1]) model.between = [block](const torch::Tensor& x) { return recompute(block, x); };
    Trainer(on(name, {.deterministic = true})).fit(model, loader_of(20));
  }
  require(distance(models[0], models[1]) == 0,
          "the second run has the first one's dropout, and leaves no trace");
}

/// Its state is made at the first step, so a resume finds nothing to take the device from.
struct Heavy : torch::optim::Optimizer, Stateful {
  Heavy(const std::vector<torch::Tensor>& weights, double rate)
      : Optimizer(weights, std::make_unique<torch::optim::SGDOptions>(rate)) {
    register_state("speeds", speeds);
  }
  torch::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (int i = 0; const torch::Tensor& weight : param_groups().front().params()) {
      torch::Tensor& speed = speeds.try_emplace(i++, torch::zeros_like(weight)).first->second;
      weight.sub_(speed.lerp_(weight.grad(), 0.5), 0.05);
    }
    return {};
  }
  std::map<int, torch::Tensor> speeds;
};

void check_own_optimizer(const std::string& name) {
  std::array<Net, 3> models;
  for (std::size_t i = 0; Net& model : models) {
    model.optimizers = [&model](Context&) { return std::make_shared<Heavy>(model.parameters(), 0.05); };
    Trainer(on(name, {.max_steps = i == 1 ? 3 : 6}))
        .fit(model, loader_of(8), {.ckpt_path = i == 2 ? "last" : ""});
    ++i;
  }
  require(distance(models[2], models[0]) < 1e-6, "the optimizer's state resumes on the device");
}

void check_moving_checkpoints(const std::string& name) {
  const auto fit = [](Net& model, const std::string& accelerator, int steps, const char* run) {
    use<torch::optim::AdamW>(model);
    log_widely(model);
    Trainer trainer(on(accelerator, {.max_steps = steps, .run_name = run}));
    trainer.add<EMAWeightAveraging>();
    trainer.add<ModelPruning>({.amount = 0.1});
    return trainer.fit(model, loader_of(20), loader_of(8), {.ckpt_path = "last"});
  };
  std::array<Net, 4> models;
  const FitResult expected = fit(models[0], "cpu", 18, "still");
  fit(models[1], name, 7, "moving");
  fit(models[2], "cpu", 13, "moving");
  require_near(models[3], fit(models[3], name, 18, "moving"), models[0], expected);
}

void require_no_waits(const std::string& name, int ranks, const Loader<Example>& data) {
  Net model;
  log_widely(model);
  use<torch::optim::Adam>(model);
  model.register_buffer("shared", torch::ones({2}));
  Trainer trainer(on(rig_for(name), {.devices = ranks, .gradient_clip_val = 0.5, .max_steps = 20}));
  trainer.add<EMAWeightAveraging>();
  int before = 0;
  trainer.add<LambdaCallback>({.on_train_batch_end = [&](Context& ctx) {
    if (ctx.global_step() == 2) before = waits_so_far();
    if (ctx.global_step() != 19) return;
    require(waits_so_far() == before, detail::concat("17 steps waited ", waits_so_far() - before, " times"));
    ctx.callback_metrics();
    require(waits_so_far() > before, "reading a value counts as a wait");
  }});
  trainer.fit(model, data);
}

void check_no_waits(const std::string& name) {
  count_waits();
  require_no_waits(name, 1, loader_of(200));
  const at::Device device(name + ":0");
  require_no_waits(
      name, 1,
      tensor_loader(samples(200).data.to(device), samples(200).target.to(device), {.batch_size = 4}));
}

void check_choice(const std::string& name) {
  const std::shared_ptr<Accelerator> best = AcceleratorChoice().resolve();
  require(best->type() == at::Device(name).type(), "auto finds the device");
  const int last = best->auto_device_count() - 1;
  Net model;
  model.in_training = [last](Context& ctx) {
    require(ctx.batch<Example>().data.device().index() == last, "the listed device is used");
    require(!ctx.device().is_cuda() || ctx.accelerator().device_stats(ctx.device()).at("allocated_mb") > 0,
            "CUDA tells of its memory");
  };
  Trainer(on(name, {.benchmark = true, .devices = {last}})).fit(model, loader_of(8));
  require(error_of([&] {
            Trainer(on(name, {.devices = {last + 1}})).fit(model, loader_of(8));
          }).find("can be seen") != std::string::npos,
          "a device that is not there is named");
  require(error_of([&] {
            Trainer(on(shared_device(name), {.devices = 2})).fit(model, loader_of(8));
          }).find("No accelerator works after a fork") != std::string::npos,
          "a fork that comes too late is explained");
}

void check_backend_alone(const std::string& name) {
  const std::shared_ptr<Accelerator> accelerator = rig_for(name).resolve();
  std::vector<at::Tensor> ones = {torch::ones({5}, accelerator->select_device(0))};
  const auto backend = accelerator->collective_backend(c10::make_intrusive<c10d::HashStore>(), 0, 1);
  require(backend != nullptr, "the device has a collective backend");
  backend->allreduce(ones)->wait();
  require(ones.front().sum().item<int>() == 5, "the sum of one rank is its own");
  backend->shutdown();
}

void require_ranks_match(const AcceleratorChoice& accelerator) {
  require_match(accelerator, 2, {.accumulate_grad_batches = 2, .gradient_clip_val = 0.5}, log_widely);
  require_match(accelerator, 2,
                {.accumulate_grad_batches = 2, .gradient_clip_val = 0.5, .shard = Shard::optimizer},
                use<torch::optim::AdamW>);
  require_match(accelerator, 2, {.precision = Precision::fp64}, [](Net& model) {
    model.between = [norm = model.register_module("norm", SyncBatchNorm(8))](const torch::Tensor& x) mutable {
      return norm->forward(x);
    };
  });
}

void check_ranks_on_one_device(const std::string& name) {
  require_ranks_match(shared_device(name));
}

void check_two_devices(const std::string& name) {
  require_ranks_match(rig_for(name));
  count_waits();
  require_no_waits(name, 2, loader_of(200));

  std::array<Net, 2> models;
  for (Net& model : models) {
    seed_cpu(0);
    model.dropout = 0.3;
    Trainer(on(rig_for(name),
               {.deterministic = true, .devices = Devices::all(), .strategy = Strategy::ddp_spawn}))
        .fit(model, loader_of(40));
  }
  require(distance(models[0], models[1]) == 0, "the ranks' dropout follows from the caller's seed");
}

}  // namespace
}  // namespace fulmen::testing

int main(int argc, char** argv) try {
  using namespace fulmen::testing;
  const std::map<std::string, void (*)(const std::string&)> checks = {
      {"backend_alone", check_backend_alone},
      {"choice", check_choice},
      {"exact_resume", check_exact_resume},
      {"moving_checkpoints", check_moving_checkpoints},
      {"no_waits", check_no_waits},
      {"optimizers", check_optimizers},
      {"own_optimizer", check_own_optimizer},
      {"precision", check_precision},
      {"ranks_on_one_device", check_ranks_on_one_device},
      {"recompute", check_recompute},
      {"resident_data", check_resident_data},
      {"toolbox", check_toolbox},
      {"two_devices", check_two_devices}};
  if (argc != 3 || !checks.contains(argv[2])) throw fulmen::Error("usage: device_checks ACCELERATOR CHECK");
  const std::string accelerator = argv[1];
  if (accelerator == "pretend") fulmen::load_backend(PRETEND_BACKEND);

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
