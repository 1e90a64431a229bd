#pragma once

#include <fulmen/trainer/stepper.h>

#include "train/loop/run.h"

// A stepper's predictions, and their derivatives with respect to the batch.
namespace fulmen::detail {

/// While it lives, the model has its weights for evaluation. Afterwards it has the trained ones, and the
/// modes that it had.
class EvaluationScope {
 public:
  explicit EvaluationScope(Run& run);
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;
  ~EvaluationScope();

 private:
  Run& run_;
};

/// `Stepper::predict`, `input_gradient` and `jacobian`. They need an `EvaluationScope`.
Outputs predict_batch(Run& run, const AnyBatch& batch, Prediction kind);
std::vector<at::Tensor> input_gradients(Run& run, const AnyBatch& batch, const Outputs& dy);
std::vector<at::Tensor> input_jacobians(Run& run, const AnyBatch& batch, const std::string& output);

/// `dy` under the names of the `outputs`, and in their shapes, types and places.
Outputs fitted_to(const Outputs& outputs, const Outputs& dy);

}  // namespace fulmen::detail
