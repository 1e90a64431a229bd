#pragma once

#include <optional>

#include <fulmen/core/metrics.h>
#include <fulmen/core/state.h>

namespace fulmen {

class Context;

/// Every hook, for models, callbacks and data modules alike. Each runs on every rank: first for the data
/// module, then for the callbacks, then for the model. docs/reference/hooks.md shows their order.
class Hooks : public Stateful {
 public:
  /// A dictionary of what tells this run from others, beyond what the Trainer sees. Rank 0 asks before
  /// `setup`.
  virtual Value run_identity() const { return {}; }
  /// The metric that says which weights are best. The default checkpoint also keeps the best by the first.
  virtual std::optional<Monitor> score_monitor() const { return std::nullopt; }
  /// Return true if `on_exception` saves a checkpoint. Each batch then starts with a copy of the buffers and
  /// the registered state, so that the file has them as they were before the failed batch.
  virtual bool saves_on_exception() const { return false; }

  /// What a fit has settled that its weights are of no use without, such as the classes or the scale of the
  /// inputs. Every checkpoint has it, weights-only ones too.
  virtual Value save_schema() const { return {}; }
  /// Gets that before `setup`, if the call has a checkpoint. It is nothing if that file has none.
  virtual void load_schema(const Value& /*schema*/) {}

  /// Under `ddp_spawn`: what the caller gets from its node's first rank, and no checkpoint has.
  virtual Value save_for_caller() { return {}; }
  /// Gets that in the caller, before the weights and the registered state.
  virtual void load_in_caller(const Value& /*saved*/) {}

  /// Runs on the first rank of each node only, while the others wait: the place for downloads.
  virtual void prepare_data(Context&) {}
  /// These two surround each `fit`, `validate`, `test` and `predict`. A checkpoint is restored after `setup`.
  virtual void setup(Context&) {}
  virtual void teardown(Context&) {}
  /// Takes the place of the remaining hooks; see `ctx.exception()`.
  virtual void on_exception(Context&) {}

  /// These may read and change `ctx.checkpoint()`.
  virtual void on_save_checkpoint(Context&) {}
  virtual void on_load_checkpoint(Context&) {}

  virtual void on_fit_start(Context&) {}
  virtual void on_fit_end(Context&) {}
  virtual void on_sanity_check_start(Context&) {}
  virtual void on_sanity_check_end(Context&) {}

  virtual void on_train_start(Context&) {}
  virtual void on_train_epoch_start(Context&) {}
  virtual void on_train_batch_start(Context&) {}
  virtual void on_before_zero_grad(Context&) {}
  virtual void on_before_backward(Context&) {}
  virtual void on_after_backward(Context&) {}
  virtual void on_before_optimizer_step(Context&) {}
  virtual void on_after_optimizer_step(Context&) {}
  /// Follows every step that `global_step` counts, the one at the end of a stream too, which has no batch.
  virtual void on_step_end(Context&) {}
  virtual void on_train_batch_end(Context&) {}
  virtual void on_train_epoch_end(Context&) {}
  /// Follows the checkpoints of an epoch, and of a validation within one. Change weights here, and each file
  /// has the weights that were scored.
  virtual void on_scores_recorded(Context&) {}
  virtual void on_train_end(Context&) {}

  virtual void on_validation_start(Context&) {}
  virtual void on_validation_epoch_start(Context&) {}
  virtual void on_validation_batch_start(Context&) {}
  virtual void on_validation_batch_end(Context&) {}
  virtual void on_validation_epoch_end(Context&) {}
  virtual void on_validation_end(Context&) {}

  virtual void on_test_start(Context&) {}
  virtual void on_test_epoch_start(Context&) {}
  virtual void on_test_batch_start(Context&) {}
  virtual void on_test_batch_end(Context&) {}
  virtual void on_test_epoch_end(Context&) {}
  virtual void on_test_end(Context&) {}

  virtual void on_predict_start(Context&) {}
  virtual void on_predict_epoch_start(Context&) {}
  virtual void on_predict_batch_start(Context&) {}
  virtual void on_predict_batch_end(Context&) {}
  virtual void on_predict_epoch_end(Context&) {}
  virtual void on_predict_end(Context&) {}
};

}  // namespace fulmen
