#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>

#include <fulmen/callbacks/lambda.h>
#include <fulmen/callbacks/pruning.h>
#include <fulmen/callbacks/weight_averaging.h>
#include <fulmen/core/seed.h>
#include <fulmen/data/stream.h>
#include <fulmen/trainer/sync_batch_norm.h>

#include "compute/device_checks/checks.h"

namespace fulmen::testing {
namespace {

void check_backend_alone(const std::string& name) {
  const std::shared_ptr<Accelerator> accelerator = rig_for(name).resolve();
  std::vector<at::Tensor> ones = {torch::ones({5}, accelerator->select_device(0))};
  const auto backend = accelerator->collective_backend(c10::make_intrusive<c10d::HashStore>(), 0, 1);
  require(backend != nullptr, "the device has a collective backend");
  backend->allreduce(ones)->wait();
  require(ones.front().sum().item<int>() == 5, "the sum of one rank is its own");
  backend->shutdown();
}

void require_ranks_match(const std::string& name, const AcceleratorChoice& accelerator) {
  require_match(accelerator, 2, {.accumulate_grad_batches = 2, .gradient_clip_val = 0.5}, log_widely);
  require_match(accelerator, 2,
                {.accumulate_grad_batches = 2, .gradient_clip_val = 0.5, .shard = Shard::optimizer},
                use<torch::optim::AdamW>);
  require_match(accelerator, 2, {.max_steps = 3, .shard = Shard::optimizer}, use<torch::optim::AdamW>,
                [](Trainer& trainer) {
                  trainer.add<EMAWeightAveraging>();
                  trainer.add<ModelPruning>({.amount = 0.25});
                });
  const Precision widest = offers(name, Precision::fp64) ? Precision::fp64 : Precision::fp32;
  require_match(accelerator, 2, {.precision = widest}, [](Net& model) {
    model.between = [norm = model.register_module("norm", SyncBatchNorm(8))](const torch::Tensor& x) mutable {
      return norm->forward(x);
    };
  });
}

void check_ranks_on_one_device(const std::string& name) {
  require_ranks_match(name, shared_device(name));
}

void check_two_devices(const std::string& name) {
  require_ranks_match(name, rig_for(name));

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

void check_no_waits_on_two_devices(const std::string& name) {
  count_waits();
  require_no_waits(name, 2, loader_of(200));
}

// Rank 0's first bucket is complete before the norm's sum in backward, and rank 1's only after it.
void check_uneven_backward(const std::string& name) {
  const auto fit = [](const AcceleratorChoice& accelerator) {
    Net model;
    const auto norm = model.register_module("norm", SyncBatchNorm(8));
    const auto last = model.register_module(
        "last",
        torch::nn::Embedding(torch::nn::EmbeddingOptions(300'000, 1)._weight(torch::ones({300'000, 1}))));
    model.between = [=](const torch::Tensor& x) { return norm->forward(x); };
    model.step = [&](const Example& batch, Context& ctx) {
      const torch::Tensor loss = model.loss(batch);
      return ctx.rank() == 0 ? loss + last->weight.square().sum() : loss;
    };
    seed_cpu(0);
    Trainer(on(accelerator, {.devices = 2,
                             .find_unused_parameters = true,
                             .max_steps = 3,
                             .timeout = std::chrono::seconds(30)}))
        .fit(model, loader_of(32));
    return flat_weights(model);
  };
  require(fit(rig_for(name)).allclose(fit("cpu"), 0, 1e-4), "the weights are the CPU's");
}

/// On the CPU, such a tensor would be gathered in place, and in parts.
void check_large_shards(const std::string& name) {
  require_match(rig_for(name), 2, {.max_steps = 2, .shard = Shard::optimizer}, [](Net& model) {
    const torch::Tensor large = model.register_parameter("large", torch::ones({300'000, 8}));
    model.between = [large](const torch::Tensor& x) { return x * (large[0] + large[-1]); };
  });
}

void check_early_failure(const std::string& name) {
  setenv("FULMEN_TRANSPORT", "gloo", 1);
  Net model;
  Trainer trainer(on(rig_for(name), {.devices = 2}));
  trainer.add<LambdaCallback>({.setup = [](Context& ctx) { require(ctx.rank() != 1, "it blew up"); }});
  require_error("rank 1 failed in setup: untrue: it blew up", [&] { trainer.fit(model, loader_of(8)); });
}

void check_loader_threads(const std::string& name) {
  const auto on_current_device = [&](const StreamPosition& position) {
    const torch::Tensor x = torch::ones({2, 4}, at::Device(name));
    require(x.device().index() == position.rank,
            detail::concat("rank ", position.rank, " loads onto ", x.device()));
    return std::optional(Example{x, x.slice(1, 1)});
  };
  Net model;
  const FitResult fit = Trainer(on(rig_for(name), {.devices = 2, .max_steps = 3}))
                            .fit(model, stream_loader(on_current_device, {.prefetch = 2}));
  require(fit.global_step == 3, "the stream is read");
}

}  // namespace

Checks rank_checks() {
  return {{"backend_alone", check_backend_alone},
          {"early_failure", check_early_failure},
          {"large_shards", check_large_shards},
          {"loader_threads", check_loader_threads},
          {"no_waits_on_two_devices", check_no_waits_on_two_devices},
          {"ranks_on_one_device", check_ranks_on_one_device},
          {"two_devices", check_two_devices},
          {"uneven_backward", check_uneven_backward}};
}

}  // namespace fulmen::testing
