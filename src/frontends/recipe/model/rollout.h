#pragma once

#include "frontends/recipe/model/standardization.h"

namespace fulmen::detail {

/// Runs a model along a series, on its own outputs.
///
/// A tensor has its time steps side by side in its channels: [samples, steps * channels, grid...]. A batch's
/// first input has the `past` steps, and its target `steps` times `future` of them. Input channels that are
/// no targets, such as a forcing, come from a second input, which has the steps that later runs need.
struct Rollout {
  /// The steps that one run of the model gives, and takes.
  std::int64_t future = 1, past = 1;
  /// How often the model runs.
  std::int64_t steps = 1;
  /// For each channel of the inputs, the targets' channel that has the same variable, or -1.
  std::vector<std::int64_t> sources;
  std::int64_t target_channels = 0;
  /// Whether the model takes NaN for a missing value, as a file of `fulmen export` does.
  bool model_fills_gaps = false;

  std::int64_t input_channels() const { return std::ssize(sources); }
  bool needs_forcing() const { return steps > 1 && std::ranges::count(sources, -1) > 0; }

  /// With 0 for each missing value. Under `model.standardize`, that is the mean.
  static at::Tensor filled(const at::Tensor& window) { return window.masked_fill(window.isnan(), 0); }
  at::Tensor for_model(const at::Tensor& window) const { return model_fills_gaps ? window : filled(window); }
  /// The outputs of all runs. What was missing in the last step of the past stays so.
  at::Tensor run(const std::vector<at::Tensor>& inputs,
                 const std::function<at::Tensor(const at::Tensor&)>& model) const;

  /// Each step of the windows as a sample of its own, on which each variable's scale is measured.
  c::Batch single_steps_of(const c::Batch& batch) const;
  /// Makes those scales hold for whole windows. A variable has one scale, as an input and as a target.
  Standardization for_windows(Standardization scales) const;
};

}  // namespace fulmen::detail
