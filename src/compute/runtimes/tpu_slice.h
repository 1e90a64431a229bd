#pragma once

#include <string>
#include <vector>

#include <fulmen/devices/accelerator.h>

namespace fulmen::detail {

/// The numbers of this machine's TPU chips that the process may use. It loads no library to find them.
std::vector<int> visible_tpu_chips();

/// Starts TorchTPU on the chip that `request` asks for, as one of a slice of all its ranks. If it runs
/// already, this checks that it fits. It is collective.
void start_tpu_slice(const DeviceRequest& request);

}  // namespace fulmen::detail
