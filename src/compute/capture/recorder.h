#pragma once

#include <fulmen/exported/save_exported.h>

#include "compute/capture/recording.h"

namespace fulmen::detail {

/// Runs the function once, on copies of the inputs. `state` has the parameters and the buffers, and any other
/// tensor from outside becomes a constant. Throws if the graph would not hold for other values of the inputs.
/// Only if it `guards_memory` does it notice a read through a pointer, which then throws within the function.
Recording record_function(const ExportedFunction& function, const std::vector<at::Tensor>& inputs,
                          const std::vector<ExportedProgram::Input>& state, bool guards_memory = false);

}  // namespace fulmen::detail
