#pragma once

#include <torch/nn/module.h>

#include "train/progress.h"

namespace fulmen::detail {

/// Warns, once, of tensors that get gradients, outlive their batch, and are in no optimizer.
class UntrainedCheck {
 public:
  /// Walking the graph costs time, so it is done in ever fewer batches of an epoch.
  bool is_due(const Progress& at) const;
  /// Before a backward pass. `known` are the tensors that are meant to get gradients.
  void look(const at::Tensor& loss, const std::vector<at::Tensor>& known);
  /// After the batch, when its graph is gone.
  void report(const torch::nn::Module& model);

 private:
  std::vector<at::Tensor> suspects_;
  bool reported_ = false;
};

}  // namespace fulmen::detail
