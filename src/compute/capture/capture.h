#pragma once

#include <fulmen/exported/save_exported.h>

#include "compute/exported/archive.h"

namespace fulmen::detail {

/// What `save_exported` writes, once it has been checked. Its weights are the model's own tensors.
Archive capture(torch::nn::Module& model, const ExportedFunction& function,
                const std::vector<at::Tensor>& given, const SaveExportedOptions& options);

}  // namespace fulmen::detail
