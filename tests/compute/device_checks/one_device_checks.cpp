#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/guards.h>
#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/core/seed.h>
#include <fulmen/optim/schedulers.h>
#include <fulmen/trainer/recompute.h>
#include <fulmen/tuner/tuner.h>

#include "base/core/dispatch.h"
#include "compute/device_checks/checks.h"

namespace fulmen::testing {
namespace {

at::Generator generator_of(const std::string& name) {
  return at::globalContext().defaultGenerator(first_device(name));
}

void seed_both(const std::string& name, std::uint64_t device_seed) {
  seed_cpu(0);
  generator_of(name).set_current_seed(device_seed);
}

void check_optimizers(const std::string& name) {
  require_match(rig_for(name), 1, {}, [](Net& model) {
    model.optimizers = [&model](Context&) -> Optimizers {
      return {torch::optim::SGD(model.parameters(), 0.1),
              ExponentialLR({.gamma = 0.8}),
              {.interval = Interval::step}};
    };
  });
  for (const bool fused : {true, false}) {
    for (const Shape& shape :
         {Shape(log_widely), Shape(use<torch::optim::Adam>), Shape(use<torch::optim::AdamW>)}) {
      require_match(rig_for(name), 1,
                    {.accumulate_grad_batches = 2, .fused_optimizers = fused, .gradient_clip_val = 0.5},
                    shape);
    }
  }
  require_match(rig_for(name), 1, {.accumulate_grad_batches = 2, .compile = true}, use<torch::optim::Adam>);
}

void check_toolbox(const std::string& name) {
  require_match(rig_for(name), 1, {}, log_widely, [](Trainer& trainer) {
    trainer.add<EMAWeightAveraging>();
    trainer.add<ModelPruning>({.amount = 0.25});
    trainer.add<SpikeDetection>();
    trainer.add<EarlyStopping>({.monitor = minimize("val_loss")});
  });
}

void check_precision(const std::string& name) {
  for (const auto& [precision, type] :
       {std::pair(Precision::bf16_mixed, at::kBFloat16), std::pair(Precision::fp16_mixed, at::kHalf)}) {
    if (!offers(name, precision)) continue;
    Net model;
    model.between = [wanted = type](const torch::Tensor& hidden) {
      require(hidden.scalar_type() == wanted, "the step runs under autocast");
      return hidden;
    };
    const auto before = Net().loss(samples(64)).item<double>();
    const FitResult fit =
        Trainer(on(rig_for(name), {.precision = precision})).fit(model, loader_of(64), loader_of(64));
    require(fit.metrics.at("val_loss") < before / 3, "the loss falls");
    require(model.fc1->weight.scalar_type() == at::kFloat, "the weights stay float32");
  }
}

void check_resident_data(const std::string& name) {
  const at::Device device = first_device(name);
  const Example all = samples(51);
  const LoaderOptions options{.batch_size = 8, .num_workers = 2, .shuffle = true};
  const auto resident = tensor_loader(all.data.to(device), all.target.to(device), options);
  Net model;
  Net wanted;
  Trainer trainer(on(rig_for(name), {}));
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
    seed_both(name, seed);
    model.dropout = 0.3;
    use<torch::optim::Adam>(model);
    Trainer trainer(on(rig_for(name), {.deterministic = true, .max_steps = steps, .run_name = run}));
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
    seed_both(name, 0);
    const auto block =
        [norm = model.register_module("norm", torch::nn::BatchNorm1d(8))](const torch::Tensor& x) mutable {
          return torch::dropout(norm->forward(x), 0.3, norm->is_training());
        };
    model.between = block;
    if (&model == &models[1]) model.between = [block](const torch::Tensor& x) { return recompute(block, x); };
    Trainer(on(rig_for(name), {.deterministic = true})).fit(model, loader_of(20));
  }
  // XLA fuses the two kinds of step in different ways.
  const double gap = distance(models[0], models[1]);
  require(gap <= (name == "tpu" ? 1e-6 : 0),
          detail::concat("the second run has the first one's dropout, and leaves no trace: ", gap));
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
    Trainer(on(rig_for(name), {.max_steps = i == 1 ? 3 : 6}))
        .fit(model, loader_of(8), {.ckpt_path = i == 2 ? "last" : ""});
    ++i;
  }
  require(distance(models[2], models[0]) < 1e-6, "the optimizer's state resumes on the device");
}

void check_moving_checkpoints(const std::string& name) {
  const auto fit = [](Net& model, const std::string& accelerator, int steps, const char* run) {
    use<torch::optim::AdamW>(model);
    log_widely(model);
    Trainer trainer(on(rig_for(accelerator), {.max_steps = steps, .run_name = run}));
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

void check_no_waits(const std::string& name) {
  count_waits();
  require_no_waits(name, 1, loader_of(200));
  const at::Device device = first_device(name);
  require_no_waits(
      name, 1,
      tensor_loader(samples(200).data.to(device), samples(200).target.to(device), {.batch_size = 4}));
}

/// The losses are read late, at the hundredth step or at a checkpoint, and the error names the step all the
/// same.
void check_not_finite(const std::string& name) {
  for (const std::int64_t batches : {8, 150}) {
    Net model;
    model.step = [&](const Example& batch, Context& ctx) {
      return model.loss(batch) * (ctx.global_step() == 4 ? NAN : 1);
    };
    Trainer trainer(on(rig_for(name), {.max_epochs = 1}));
    trainer.add<LambdaCallback>(
        {.on_train_epoch_end = [](Context& ctx) { ctx.save_checkpoint("spoilt.ckpt"); }});
    const std::string error = error_of([&] { trainer.fit(model, loader_of(4 * batches)); });
    require(error.find("the loss is nan in step 5") != std::string::npos && !fs::exists("spoilt.ckpt"),
            error);
  }
}

void check_choice(const std::string& name) {
  const std::shared_ptr<Accelerator> best = AcceleratorChoice().resolve();
  require(best->type() == rig_for(name).resolve()->type(), "auto finds the device");
  const int last = best->auto_device_count() - 1;
  Net model;
  model.in_training = [last](Context& ctx) {
    require(ctx.batch<Example>().data.device().index() == last, "the listed device is used");
    require(!ctx.device().is_cuda() || ctx.accelerator().device_stats(ctx.device()).at("allocated_mb") > 0,
            "CUDA tells of its memory");
  };
  Trainer(on(rig_for(name), {.benchmark = true, .devices = {last}})).fit(model, loader_of(8));
  require(error_of([&] {
            Trainer(on(rig_for(name), {.devices = {last + 1}})).fit(model, loader_of(8));
          }).find("can be seen") != std::string::npos,
          "a device that is not there is named");
  require_error("No accelerator works after a fork",
                [&] { Trainer(on(shared_device(name), {.devices = 2})).fit(model, loader_of(8)); });
}

/// The running statistics show only in the validation's loss.
void check_norms(const std::string& name) {
  require_match(rig_for(name), 1, {}, [](Net& model) {
    auto of_batch = model.register_module("of_batch", torch::nn::BatchNorm1d(8));
    auto of_sample = model.register_module(
        "of_sample",
        torch::nn::InstanceNorm1d(torch::nn::InstanceNorm1dOptions(2).track_running_stats(true)));
    model.between = [=](const torch::Tensor& x) mutable {
      return of_batch->forward(x) + of_sample->forward(x.view({-1, 2, 4})).flatten(1);
    };
  });
}

void check_batches(const std::string& name) {
  const std::shared_ptr<Accelerator> accelerator = rig_for(name).resolve();
  const at::Device device = accelerator->select_device(0);
  const torch::Tensor grid = torch::arange(24.).view({2, 3, 4});
  for (const torch::Tensor& tensor :
       {grid, grid[0][0].expand({5, 4}), grid.permute({2, 0, 1}), grid.select(2, 1),
        grid.flatten().unfold(0, 4, 2), grid.sum(), grid.slice(0, 0, 0),
        name == "tpu" ? grid : grid.pin_memory()}) {  // XLA's CPU runtime pins nothing.
    require((accelerator->transfer(tensor, device) + 1).cpu().equal(tensor + 1),
            detail::concat("strides ", tensor.strides(), " arrive"));
  }
}

void check_copies(const std::string& name) {
  const auto with_gradient = [&](double gradient) {
    const torch::Tensor weight = torch::ones({3}, first_device(name)).requires_grad_();
    (weight * gradient).sum().backward();
    return weight;
  };
  Net model;
  model.in_training = [&](Context& /*ctx*/) {
    const torch::Tensor source = with_gradient(2);
    const torch::Tensor target = with_gradient(5);
    const torch::NoGradGuard no_grad;
    target.copy_(source);
    at::_foreach_copy_({target}, {source});
    require(target.grad().sum().item<double>() == 15, "a copy leaves its target's gradient alone");
    for (const torch::Tensor& copy : {source.clone(), source.cpu(), source.to(torch::kBFloat16)})
      require(!copy.grad().defined(), "a new copy has no gradient");
  };
  Trainer(on(rig_for(name), {.max_steps = 1})).fit(model, loader_of(4));
}

void check_module_overrides(const std::string& name) {
  struct Follower : torch::nn::Module {
    using Module::to;
    void to(torch::Device device, bool non_blocking) override {
      Module::to(device, non_blocking);
      unregistered = unregistered.to(device);
    }
    torch::Tensor unregistered = torch::ones({8});
  };
  Net model;
  const auto follower = model.register_module("follower", std::make_shared<Follower>());
  const auto recurrent = model.register_module("recurrent", torch::nn::RNN(8, 8));
  model.between = [&](const torch::Tensor& x) {
    const std::vector<torch::Tensor> weights = recurrent->parameters();
    require(!x.is_cuda() || weights.front().is_alias_of(weights.back()),
            "cuDNN has the weights in one block");
    return std::get<0>(recurrent->forward((x * follower->unregistered).unsqueeze(0)))[0];
  };
  Trainer(on(rig_for(name), {})).fit(model, loader_of(8));
  require(follower->unregistered.is_cpu(), "the override sees the way back too");
}

void check_generators(const std::string& name) {
  const auto fit = [&](Net& model, bool fails, const fs::path& from = {}) {
    seed_both(name, from.empty() ? 1 : 2);
    model.dropout = 0.3;
    Trainer trainer(on(rig_for(name), {.deterministic = true, .max_steps = 6}));
    trainer.add<LambdaCallback>(
        {.on_after_backward = [&](Context& ctx) { require(!fails || ctx.global_step() != 3, "it blew up"); },
         .on_exception = [](Context& ctx) { ctx.save_checkpoint("failed.ckpt"); }});
    trainer.fit(model, loader_of(16), {.ckpt_path = from});
  };
  std::array<Net, 2> models;
  fit(models[0], false);
  require_error("it blew up", [&] { fit(models[1], true); });
  fit(models[1], false, "failed.ckpt");
  require(distance(models[0], models[1]) == 0, "the failed step is done again with its dropout");

  const torch::Tensor before = generator_of(name).get_state();
  lr_find(Trainer(on(rig_for(name), {})), models[0], loader_of(16), {.num_training = 3});
  require(generator_of(name).get_state().equal(before), "a finder leaves the generator as it was");
}

void check_seeding(const std::string& name) {
  const auto draw = [&](std::uint64_t seed) {
    seed_everything(seed);
    return torch::rand({8}, first_device(name)).cpu();
  };
  require(draw(1).equal(draw(1)) && !draw(1).equal(draw(2)), "the device's draws follow from the seed");
}

void check_recurrent(const std::string& name) {
  enum class Way : std::uint8_t { plain, recomputed, evaluating };
  const auto fit = [&](Way way, int steps, const char* run) {
    seed_both(name, 0);
    Net model;
    auto layers = model.register_module(
        "layers", torch::nn::RNN(torch::nn::RNNOptions(8, 8).num_layers(3).dropout(0.3)));
    layers->train(way != Way::evaluating);
    const auto block = [layers](const torch::Tensor& x) mutable {
      return std::get<0>(layers->forward(x.unsqueeze(1))).squeeze(1);
    };
    model.between = block;
    if (way == Way::recomputed)
      model.between = [block](const torch::Tensor& x) { return recompute(block, x); };
    Trainer(on(rig_for(name), {.deterministic = true, .max_steps = steps, .run_name = run}))
        .fit(model, loader_of(16), {.ckpt_path = "last"});
    return flat_weights(model);
  };
  for (const bool bias : {true, false}) {
    require_match(rig_for(name), 1, {.allow_tf32 = false, .max_steps = 3}, [bias](Net& model) {
      auto layers = model.register_module(
          "layers", torch::nn::RNN(torch::nn::RNNOptions(8, 8).num_layers(2).bias(bias).dropout(1e-9)));
      model.between = [layers](const torch::Tensor& x) mutable {
        return std::get<0>(layers->forward(x.unsqueeze(0)))[0];
      };
    });
  }
  const torch::Tensor whole = fit(Way::plain, 4, "whole");
  require(fit(Way::recomputed, 4, "recomputed").allclose(whole, 0, 1e-6),
          "the second run has the first one's dropout");
  fit(Way::plain, 2, "parts");
  require(fit(Way::plain, 4, "parts").equal(whole), "the resume is exact");
  require(!fit(Way::evaluating, 4, "evaluating").allclose(whole, 0, 1e-6),
          "in evaluation mode, nothing is dropped");
}

/// Scaling and clipping take all gradients at once, and not a kernel for each.
void check_launches(const std::string& name) {
  struct Counter final : detail::OperatorObserver {
    void before(const c10::FunctionSchema& schema, Values /*arguments*/) override { ++calls[schema.name()]; }
    void after(Values /*results*/) override {}
    std::map<std::string, int> calls;
  } counter;
  for (const ClipAlgorithm algorithm : {ClipAlgorithm::norm, ClipAlgorithm::value}) {
    Net model;
    use<torch::optim::SGD>(model);  // Where it is not fused, momentum would multiply too.
    Trainer trainer(on(rig_for(name), {.gradient_clip_algorithm = algorithm,
                                       .gradient_clip_val = 0.01,
                                       .max_steps = 4,
                                       .precision = Precision::fp16_mixed}));
    detail::observe_operators(counter, [&] { trainer.fit(model, loader_of(16)); });
  }
  require(counter.calls["aten::_foreach_mul_"] > 0 && counter.calls["aten::_foreach_clamp_max_"] > 0,
          "they have run");
  require(counter.calls["aten::mul_"] + counter.calls["aten::clamp_"] == 0, "none takes a single gradient");
}

void check_fine_tuning(const std::string& name) {
  std::array<Net, 3> models;
  for (std::size_t i = 0; Net& model : models) {
    model.fc1->weight.requires_grad_(false);
    use<torch::optim::AdamW>(model);
    Trainer(
        on(rig_for(name), {.deterministic = true, .max_steps = i == 1 ? 3 : 6, .save_frozen_weights = false}))
        .fit(model, loader_of(8), {.ckpt_path = i == 2 ? "last" : ""});
    ++i;
  }
  require(distance(models[2], models[0]) == 0, "a resume on the base is exact");
  models[1].fc1->weight.add_(1);
  require_error("differ in the model",
                [&] { Trainer(on(rig_for(name), {})).fit(models[1], loader_of(8), {.ckpt_path = "last"}); });
}

}  // namespace

Checks one_device_checks() {
  return {{"batches", check_batches},
          {"choice", check_choice},
          {"copies", check_copies},
          {"exact_resume", check_exact_resume},
          {"fine_tuning", check_fine_tuning},
          {"generators", check_generators},
          {"launches", check_launches},
          {"module_overrides", check_module_overrides},
          {"moving_checkpoints", check_moving_checkpoints},
          {"no_waits", check_no_waits},
          {"norms", check_norms},
          {"not_finite", check_not_finite},
          {"optimizers", check_optimizers},
          {"own_optimizer", check_own_optimizer},
          {"precision", check_precision},
          {"recompute", check_recompute},
          {"recurrent", check_recurrent},
          {"resident_data", check_resident_data},
          {"seeding", check_seeding},
          {"toolbox", check_toolbox}};
}

}  // namespace fulmen::testing
