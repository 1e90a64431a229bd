#pragma once

#include <map>
#include <string>
#include <vector>

#include <torch/nn/module.h>

#include "base/core/checkpoint.h"

namespace fulmen::detail {

/// Puts other weights, such as an average, into the model for a while, and keeps those that are trained.
class WeightSwap {
 public:
  using Weights = std::map<std::string, at::Tensor>;

  explicit WeightSwap(const torch::nn::Module& model) : model_(model) {}

  void use(Weights& evaluation);
  void swap_in();
  void swap_out();

  /// `Context::copies_of`.
  std::vector<at::Tensor> copies_of(const at::Tensor& parameter) const;

  /// As a `state_dict`, whichever the model has at the moment.
  Value training_weights() const;
  /// The same with those that take their place.
  Value evaluation_weights() const;
  /// Makes a checkpoint's `state_dict` the weights for evaluation, if there are any.
  void save(Checkpoint& checkpoint) const;

 private:
  /// Null if there is none, or the parameter has since been given another shape.
  const at::Tensor* replacement_for(const std::string& name, const at::Tensor& live) const;

  const torch::nn::Module& model_;
  Weights* evaluation_ = nullptr;
  /// By the model's tensor: itself and a copy of what it held.
  std::map<const void*, std::pair<at::Tensor, at::Tensor>> set_aside_;
};

}  // namespace fulmen::detail
