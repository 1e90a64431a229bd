#pragma once

#include <memory>

#include <fulmen/devices/accelerator.h>

namespace fulmen::detail {

/// Intel's Gaudi, through its bridge for PyTorch. It follows Intel's source, and has never met a Gaudi.
std::shared_ptr<Accelerator> make_gaudi();

}  // namespace fulmen::detail
