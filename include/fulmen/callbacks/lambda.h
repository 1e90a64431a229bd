#pragma once

#include <functional>
#include <utility>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

// clang-format off
#define FULMEN_DETAIL_EACH_HOOK(X) \
  X(on_after_backward) X(on_after_optimizer_step) X(on_before_backward) \
  X(on_before_optimizer_step) X(on_before_zero_grad) X(on_exception) \
  X(on_fit_end) X(on_fit_start) X(on_load_checkpoint) \
  X(on_predict_batch_end) X(on_predict_batch_start) X(on_predict_end) \
  X(on_predict_epoch_end) X(on_predict_epoch_start) X(on_predict_start) \
  X(on_sanity_check_end) X(on_sanity_check_start) X(on_save_checkpoint) \
  X(on_scores_recorded) X(on_step_end) \
  X(on_test_batch_end) X(on_test_batch_start) X(on_test_end) \
  X(on_test_epoch_end) X(on_test_epoch_start) X(on_test_start) \
  X(on_train_batch_end) X(on_train_batch_start) X(on_train_end) \
  X(on_train_epoch_end) X(on_train_epoch_start) X(on_train_start) \
  X(on_validation_batch_end) X(on_validation_batch_start) X(on_validation_end) \
  X(on_validation_epoch_end) X(on_validation_epoch_start) X(on_validation_start) \
  X(prepare_data) X(setup) X(teardown)
// clang-format on

namespace fulmen {

/// A function for any of the hooks, under the hook's name, in alphabetical order.
struct LambdaCallbackOptions {
#define FULMEN_DETAIL_FIELD(hook) std::function<void(Context&)> hook = {};  // NOLINT(*-macro-parentheses)
  FULMEN_DETAIL_EACH_HOOK(FULMEN_DETAIL_FIELD)
#undef FULMEN_DETAIL_FIELD
};

/// A callback made of functions:
///
///     trainer.add<fulmen::LambdaCallback>({.on_train_end = [](fulmen::Context& ctx) { ... }});
class LambdaCallback : public Callback {
 public:
  using Options = LambdaCallbackOptions;
  explicit LambdaCallback(Options options) : options_(std::move(options)) {}
  bool saves_on_exception() const override { return static_cast<bool>(options_.on_exception); }

#define FULMEN_DETAIL_OVERRIDE(hook)       \
  void hook(Context& ctx) override {       \
    if (options_.hook) options_.hook(ctx); \
  }
  FULMEN_DETAIL_EACH_HOOK(FULMEN_DETAIL_OVERRIDE)
#undef FULMEN_DETAIL_OVERRIDE

 private:
  Options options_;
};

}  // namespace fulmen
