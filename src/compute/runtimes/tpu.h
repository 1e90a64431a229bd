#pragma once

#include <memory>

#include <fulmen/devices/accelerator.h>

namespace fulmen::detail {

/// Google's TPUs, through TorchTPU. Nothing is loaded until a device is asked for.
std::shared_ptr<Accelerator> make_tpu();

}  // namespace fulmen::detail
