#pragma once

#include <functional>

#include "compute/capture/recording.h"
#include "compute/exported/archive.h"

// Puts the steps that prepare a model's inputs, or finish its outputs, into its graph.
namespace fulmen::detail {

/// It must leave each dimension that may vary where it is, and never ask for the size of one.
using TensorStage = std::function<at::Tensor(const at::Tensor&)>;

/// Those of the user's inputs, and of the model's own outputs. One that is no tensor has none.
std::vector<std::optional<Form>> input_forms(const ArchivedGraph& archived);
std::vector<std::optional<Form>> output_forms(const ArchivedGraph& archived);

/// From now on, the input has the form `raw`, and the model gets what the stage makes of it.
void add_stage_before(ArchivedGraph& archived, std::size_t input, const Form& raw, const TensorStage& stage);
void add_stage_after(ArchivedGraph& archived, std::size_t output, const TensorStage& stage);

}  // namespace fulmen::detail
