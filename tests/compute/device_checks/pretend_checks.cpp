#include <csignal>
#include <fstream>
#include <thread>

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <fulmen/callbacks/lambda.h>

#include "compute/device_checks/checks.h"

namespace fulmen::testing {
namespace {

using namespace std::chrono_literals;

/// A mistake shows only if the host is quicker than the device is late, which a busy machine can spoil once
/// or twice.
void require_punished(const std::string& mistake, const std::function<bool(bool careful)>& is_right) {
  int wrong = 0;
  for (int round = 0; round < 50; ++round) {
    require(is_right(true), "the careful way fails, beside " + mistake);
    wrong += is_right(false) ? 0 : 1;
  }
  require(wrong > 0, mistake + " goes unpunished");
}

void check_hardness(const std::string& name) {
  const at::Device device = first_device(name);
  const c10::impl::VirtualGuardImpl streams(device.type());
  const c10::Stream compute = streams.getStream(device);
  const c10::Stream side = streams.getStreamFromGlobalPool(device);
  const auto follow = [&](const c10::Stream& first, const c10::Stream& second) {
    c10::Event event(device.type());
    event.record(first);
    event.block(second);
  };
  require(torch::empty({4}, device).cpu().isnan().all().item<bool>(), "new memory is poisoned");

  require_punished("reading what another stream is yet to write", [&](bool careful) {
    side.synchronize();
    const c10::StreamGuard beside(side);
    const torch::Tensor ones = torch::ones({4}, device);
    if (careful) follow(side, compute);
    const c10::StreamGuard back(compute);
    return ones.sum().item<double>() == 4;
  });
  require_punished("freeing what another stream is yet to read", [&](bool careful) {
    torch::Tensor ones = torch::ones({4}, device);
    follow(compute, side);
    const c10::StreamGuard beside(side);
    const torch::Tensor sum = ones.sum();
    if (careful) ones.record_stream(side);
    ones.reset();
    return sum.item<double>() == 4;
  });
  require_punished("writing to pinned memory that is yet to be copied", [&](bool careful) {
    const torch::Tensor pinned = torch::ones({4}).pin_memory();
    const torch::Tensor copy = pinned.to(device, /*non_blocking=*/!careful);
    pinned.zero_();
    return copy.sum().item<double>() == 4;
  });
}

void check_stuck(const std::string& name) {
  // The connection, the first sum, and a sum in mid-fit, behind which the host blocks in a read.
  for (const char* collective : {"0", "1", "9"}) {
    setenv("PRETEND_STUCK", collective, 1);
    Net model;
    require_error("which is past the timeout", [&] {
      Trainer(on(rig_for(name), {.devices = 2, .log_every_n_steps = 1, .timeout = 2s}))
          .fit(model, loader_of(64));
    });
  }
}

void check_failure_ahead_of_the_device(const std::string& name) {
  const auto fit = [&](Net& model, const std::function<void()>& fault, const fs::path& from = {}) {
    Trainer trainer(quiet(on(rig_for(name), {.devices = 2, .max_steps = 4})));
    const Hook save = [](Context& ctx) {
      const std::string error = error_of([&] { ctx.save_checkpoint("failed.ckpt"); });
      std::ofstream(detail::concat("said", ctx.rank())) << error;
    };
    const Hook strike = [&](Context& ctx) {
      if (fault && ctx.rank() == 1 && ctx.global_step() == 3) fault();
    };
    trainer.add<LambdaCallback>({.on_exception = save, .on_train_batch_start = strike});
    trainer.fit(model, loader_of(64), {.ckpt_path = from});
  };
  std::array<Net, 3> models;
  fit(models[0], nullptr);

  setenv("PRETEND_LATE_MS", "1500", 1);  // So the sums of three counted steps are yet to come.
  require_error("blew up", [&] { fit(models[1], [] { throw Error("it blew up"); }); });
  fs::rename("failed.ckpt", "sound.ckpt");
  fs::remove("said0");
  require_error("rank 1 was killed", [&] { fit(models[2], [] { std::raise(SIGKILL); }); });
  std::string said;
  std::getline(std::ifstream("said0"), said);
  require(!fs::exists("failed.ckpt") && said.starts_with("cannot save: the device"),
          "spoilt weights are not saved: " + said);

  unsetenv("PRETEND_LATE_MS");
  fit(models[1], nullptr, "sound.ckpt");
  require(distance(models[1], models[0]) == 0, "the steps that were counted have their sums");
}

void check_network_settings(const std::string& name) {
  const auto seen = [&](const char* variable) {
    Net model;
    Trainer(on(rig_for(name), {.devices = 2, .max_steps = 1})).fit(model, loader_of(8));
    std::string value;
    std::ifstream(variable) >> value;
    return value;
  };
  unsetenv("NCCL_SOCKET_IFNAME");
  require(seen("NCCL_SOCKET_IFNAME") == "=lo", "one machine stays on loopback");
  require(seen("NCCL_RUNTIME_CONNECT") == "0", "all connections are made at the start");
  setenv("NCCL_SOCKET_IFNAME", "^docker", 1);
  require(seen("NCCL_SOCKET_IFNAME") == "^docker", "the user's choice stands");
}

}  // namespace

Checks pretend_checks() {
  return {{"failure_ahead_of_the_device", check_failure_ahead_of_the_device},
          {"hardness", check_hardness},
          {"network_settings", check_network_settings},
          {"stuck", check_stuck}};
}

}  // namespace fulmen::testing
