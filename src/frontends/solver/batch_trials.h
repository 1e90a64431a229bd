#pragma once

#include <set>

#include "frontends/solver/solver_batches.h"

namespace fulmen::detail {

/// Keeps a solver's batch from ending the fit, and the model from writing to the solver's memory. Each new
/// kind of batch is first tried on a copy.
class BatchTrials {
 public:
  using Use = std::function<void(const AnyBatch&)>;

  /// `predict` leaves no trace.
  BatchTrials(SolverModel& model, Use predict) : model_(model), predict_(std::move(predict)) {}

  /// Throws if the model has no loss for such a batch.
  c::Batch tried(c::Batch batch);
  /// The same for values that are not finite, or huge. A model may mask those, so its loss decides.
  c::Batch checked(c::Batch batch);

  /// Calls `predict`, unless a prediction has succeeded with such a batch.
  void try_prediction(const c::Batch& batch, const Use& predict) { try_first(predicted_, batch, predict); }

  /// Gives `use` the solver's own memory, unless the model is known to write to its batch.
  void with_model_batch(const c::Batch& batch, const Use& use);
  /// The same for a prediction, which is its own trial.
  void with_predicted_batch(const c::Batch& batch, const Use& use);

 private:
  using Signatures = std::set<Signature>;

  /// Gives `use` a copy, if it has yet to succeed with such a batch. Returns whether it did that.
  bool try_first(Signatures& known, const c::Batch& batch, const Use& use);
  void try_loss(const AnyBatch& batch);

  SolverModel& model_;
  Use predict_;
  Signatures scored_;
  Signatures predicted_;
  bool writes_to_batch_ = false;
};

}  // namespace fulmen::detail
