#pragma once

#include <string>

#include "support/subjects.h"

// The accelerators that the checks run on, and a count of waits for them.
namespace fulmen::testing {

void load_pretend_backend();
/// The library that another program must load to have that accelerator, if there is one.
std::string backend_of(const std::string& name);

/// The built-in accelerator, or for "pretend" one that is like CUDA's.
AcceleratorChoice rig_for(const std::string& name);

/// It starts the device, if that has to be done.
at::Device first_device(const std::string& name);

/// Whether the accelerator takes that precision. A TPU refuses two.
bool offers(const std::string& name, Precision precision);

/// Puts every rank on the first device.
AcceleratorChoice shared_device(const std::string& name);

/// Has `waits_so_far` count the calls that make the host wait for a device: reads and blocking copies.
void count_waits();
int waits_so_far();

}  // namespace fulmen::testing
