#pragma once

#include <fulmen/core/state.h>

namespace fulmen {

class Context;

/// Every hook, for models, callbacks and data modules alike. Each runs on every rank: first for the data
/// module, then for the callbacks, then for the model. docs/reference.md shows their order.
class Hooks : public Stateful {
 public:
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
