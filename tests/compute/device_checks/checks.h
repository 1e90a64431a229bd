#pragma once

#include <map>

#include "compute/device_checks/rigs.h"

// The checks of training on a device. Each gets the accelerator's name, and throws if it fails.
namespace fulmen::testing {

using Checks = std::map<std::string, void (*)(const std::string&)>;

Checks one_device_checks();
Checks rank_checks();
/// Those of exported models, the command and the C API.
Checks frontend_checks();
/// That the pretend device punishes what a GPU does, and failures that only it can stage.
Checks pretend_checks();
/// Those of XLA programs, and of a runtime that starts once in a process.
Checks tpu_checks();

/// For two epochs on that accelerator, unless the options limit the steps.
TrainerOptions on(const AcceleratorChoice& accelerator, TrainerOptions options);

using Shape = std::function<void(Net&)>;

template <class Optimizer>
void use(Net& model) {
  model.optimizers = [&model](Context&) { return Optimizer(model.parameters(), 0.01); };
}
void log_widely(Net& model);

void require_near(const Net& model, const FitResult& fit, const Net& wanted, const FitResult& expected);
/// Trains on `ranks` devices, and then in one process on the CPU.
void require_match(const AcceleratorChoice& accelerator, int ranks, TrainerOptions options,
                   const Shape& shape, const std::function<void(Trainer&)>& equip = {});
/// For a fit of 20 steps, after `count_waits`.
void forbid_waits(Trainer& trainer);
void require_no_waits(const std::string& name, int ranks, const Loader<Example>& data);
void require_error(const std::string& part, const std::function<void()>& work);

}  // namespace fulmen::testing
