#pragma once

#include <memory>

#include <torch/nn/module.h>

#include "train/progress.h"

namespace fulmen::detail {

/// Finds tensors that get gradients, outlive their batch, and are in no optimizer. If the model has
/// registered one, that is its own choice and gets a warning. Otherwise the tensor is watched for one more
/// batch, and is an error unless the step differentiates with respect to it, as a physics-informed network
/// does with its points, or changes it by itself.
class UntrainedCheck {
 public:
  UntrainedCheck() = default;
  UntrainedCheck(const UntrainedCheck&) = delete;
  UntrainedCheck& operator=(const UntrainedCheck&) = delete;
  ~UntrainedCheck();

  /// Walking the graph costs time, so it is done in ever fewer batches of an epoch.
  static bool is_due(const Progress& at);
  /// Before a backward pass. `known` are the tensors that are meant to get gradients.
  void look(const at::Tensor& loss, const std::vector<at::Tensor>& known);
  /// Runs one of the Trainer's backward passes.
  void in_backward(const std::function<void()>& pass);
  /// After the batch, when its graph is gone. `trained` are the optimizers' tensors.
  void report(const torch::nn::Module& model, const std::function<std::vector<at::Tensor>()>& trained);
  /// Warns of what a fit has been too short to settle.
  void end_training() const;

 private:
  struct Watched {
    at::Tensor tensor;
    at::Tensor first_values;
    unsigned hook = 0;
    bool is_differentiated = false;
    bool has_new_gradient = false;
  };

  void watch(const at::Tensor& tensor);
  void judge_watched(const std::vector<at::Tensor>& trained);

  std::vector<at::Tensor> suspects_;
  std::vector<std::unique_ptr<Watched>> watched_;
  /// Those that have had their warning, or have turned out to need none.
  std::vector<at::Tensor> cleared_;
  bool in_backward_ = false;
};

}  // namespace fulmen::detail
