#include <torch/csrc/lazy/backend/backend_device.h>
#include <torch/csrc/lazy/core/lazy_graph_executor.h>
#include <torch/csrc/lazy/ts_backend/ts_backend_impl.h>

#include <fulmen/callbacks/monitors.h>
#include <fulmen/core/seed.h>

#include "support/support.h"

namespace fulmen::testing {
namespace {

using Accelerators = Sandbox;

/// LibTorch's lazy-tensor device, which refuses any tensor that was left on the CPU.
struct Lazy : Accelerator {
  Lazy() : Accelerator(at::kLazy) {}
  std::optional<std::string> why_unavailable() const override { return std::nullopt; }
  int auto_device_count() const override { return 8; }
  at::Device select_device(int /*index*/) override { return {at::kLazy, 0}; }
  void end_of_step(const at::Device& device) override {
    const auto place = torch::lazy::atenDeviceToBackendDevice(device);
    torch::lazy::LazyGraphExecutor::Get()->SyncLiveTensorsGraph(&place, {}, /*wait=*/true);
    torch::lazy::LazyGraphExecutor::Get()->MarkStep(place);
  }
};

TEST_F(Accelerators, TheLazyDeviceMatchesTheCpu) {
  struct Line : Model<> {
    explicit Line(at::Device device) : weight(register_parameter("weight", torch::ones({4, 3}).to(device))) {}
    torch::Tensor loss(const Batch& batch) const {
      return (batch.data.mm(weight) - batch.target).square().mean();
    }
    torch::Tensor training_step(const Batch& batch, Context& ctx) override {
      ctx.log("train_loss", loss(batch), {.on_epoch = true});
      return loss(batch);
    }
    void validation_step(const Batch& batch, Context& ctx) override { ctx.log("val_loss", loss(batch)); }
    Optimizers configure_optimizers(Context& /*ctx*/) override {
      return torch::optim::Adam(parameters(), 0.1);
    }
    torch::Tensor weight;
  };
  torch::lazy::InitTorchScriptBackend();
  Line on_cpu(at::kCPU);
  const FitResult expected = Trainer(quiet({.max_steps = 6})).fit(on_cpu, loader_of(12), loader_of(5));
  for (const int steps : {4, 6}) {
    Line model({at::kLazy, 0});
    Trainer trainer(
        logged({.accelerator = std::make_shared<Lazy>(), .log_every_n_steps = 1, .max_steps = steps}));
    trainer.add<DeviceStatsMonitor>();
    const FitResult fit = trainer.fit(model, loader_of(12), loader_of(5), {.ckpt_path = "last"});
    if (steps < 6) continue;
    EXPECT_LT(distance(model, on_cpu), 1e-5);
    for (const auto& [name, value] : expected.metrics) EXPECT_NEAR(fit.metrics.at(name), value, 1e-5) << name;
  }
  EXPECT_EQ(said("has no statistics"), 2);
  Net made_on_the_cpu;
  EXPECT_ERROR("cannot move a model from cpu to lazy:0",
               Trainer(quiet({.accelerator = std::make_shared<Lazy>(), .max_steps = 1}))
                   .fit(made_on_the_cpu, loader_of(4)));
}

TEST_F(Accelerators, OneThatIsAbsentSaysWhy) {
  EXPECT_ERROR("no runtime that works without Python", Trainer({.accelerator = "hpu"}));
  EXPECT_ERROR("has no XPU backend", Trainer({.accelerator = "xpu"}));
  EXPECT_ERROR("has no MPS backend", Trainer({.accelerator = "mps"}));
  EXPECT_ERROR("it must be auto, cpu, cuda", Trainer({.accelerator = "npu"}));
  EXPECT_ERROR("no runtime that works without Python", Trainer({.accelerator = "TPU"}));
  EXPECT_ERROR("cannot load the backend", load_backend("absent.so"));
}

TEST_F(Accelerators, SeedingTheCpuAloneDrawsAlike) {
  seed_everything(7);
  const torch::Tensor expected = torch::randn({9});
  seed_cpu(7);
  EXPECT_TRUE(torch::randn({9}).equal(expected));
}

}  // namespace
}  // namespace fulmen::testing
