#pragma once

#include <torch/nn/module.h>

#include "compute/exported/archive.h"

// Makes of a model's file the one that is deployed.
namespace fulmen::detail {

/// Leaves the graph of evaluation alone in the archive, for the CPU. If there is none, and the main graph is
/// not `is_of_evaluation` either, it is derived as `switch_to_evaluation` does.
void keep_evaluation(Archive& archive, bool is_of_evaluation);

/// Gives it the tensors of a module that was loaded from it. If those have a wider type, the graph follows.
void take_weights(Archive& archive, const torch::nn::Module& module);

/// Takes away all but the first `count` of the user's tensor inputs, the outputs without dimensions, and what
/// only those need. So goes a loss, with its labels. Returns false, and changes nothing, if the rest needs
/// them.
bool keep_predictions(Archive& archive, std::size_t count);

}  // namespace fulmen::detail
