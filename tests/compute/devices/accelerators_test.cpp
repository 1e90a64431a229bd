#include <torch/csrc/lazy/backend/backend_device.h>
#include <torch/csrc/lazy/core/lazy_graph_executor.h>
#include <torch/csrc/lazy/ts_backend/ts_backend_impl.h>
#include <torch/version.h>

#include <fulmen/callbacks/monitors.h>
#include <fulmen/core/seed.h>

#include "base/core/environment.h"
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
  EXPECT_ERROR("has no XPU backend", Trainer({.accelerator = "xpu"}));
  EXPECT_ERROR("has no MPS backend", Trainer({.accelerator = "mps"}));
  EXPECT_ERROR("it must be auto, cpu, cuda", Trainer({.accelerator = "npu"}));
  EXPECT_ERROR("this machine shows no TPU", Trainer({.accelerator = "TPU"}));
  EXPECT_ERROR("cannot load the backend", load_backend("absent.so"));
}

// No Gaudi and no bridge is at hand, so this goes as far as loading one.
TEST_F(Accelerators, GaudiIsCountedByItsLibraryOrRefused) {
  const auto fit = [](Devices devices) {
    Net model;
    Trainer(quiet({.accelerator = "hpu", .devices = std::move(devices), .max_steps = 1}))
        .fit(model, loader_of(4));
  };
  const detail::ScopedVariable packages("PYTHONPATH", fs::current_path());
  const detail::ScopedVariable module("HLS_MODULE_ID", "");
  const detail::ScopedVariable visible("HABANA_VISIBLE_MODULES", "7,5");
  EXPECT_ERROR("install Intel's habana-torch-plugin for PyTorch 2.", fit(1));
  fs::create_directories("habana_frameworks/torch");
  write_text("habana_frameworks/torch/__init__.py", "");
  write_text("habana_frameworks/torch/required_version.txt", "2.1.0\n");
  EXPECT_ERROR("is for PyTorch 2.1.0; install", fit(1));
  write_text("habana_frameworks/torch/required_version.txt", TORCH_VERSION);
  EXPECT_ERROR("it counts the Gaudi cards, so install", fit(1));

  load_backend(PRETEND_HLML);
  {
    const detail::ScopedVariable fault("PRETEND_HLML_HAS_NO_DRIVER", "1");
    EXPECT_ERROR("libhlml's hlml_init fails with the code 9", fit(1));
  }
  const std::shared_ptr<Accelerator> gaudi = AcceleratorChoice("hpu").resolve();
  EXPECT_EQ(gaudi->auto_device_count(), 2);
  EXPECT_ERROR("needs device 2, but only 2 can be seen", fit({2}));
  EXPECT_ERROR("libhabana_pytorch2_plugin.so", gaudi->select_device(1));
  EXPECT_EQ(detail::variable("HLS_MODULE_ID"), std::nullopt);  // A child process may take another card.
  EXPECT_EQ(gaudi->device_stats(at::kHPU),
            (Metrics{{"memory_mb", 7}, {"total_memory_mb", 96'000}, {"utilization_percent", 70}}));
}

TEST_F(Accelerators, SeedingTheCpuAloneDrawsAlike) {
  seed_everything(7);
  const torch::Tensor expected = torch::randn({9});
  seed_cpu(7);
  EXPECT_TRUE(torch::randn({9}).equal(expected));
}

}  // namespace
}  // namespace fulmen::testing
