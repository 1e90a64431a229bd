#pragma once

#include <cstdint>
#include <functional>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct EveryNStepsOptions {
  /// Required.
  std::function<void(Context&)> action = {};
  /// Whether rank 0 alone runs it, by way of `ctx.on_rank_zero`: the others wait, and then get its weights.
  bool rank_zero_only = false;
  /// Required.
  Count steps = 0;
};

/// Runs a function after each optimizer step that brings `global_step` to a multiple of `steps`.
class EveryNSteps : public Callback {
 public:
  using Options = EveryNStepsOptions;
  explicit EveryNSteps(Options options);

  void setup(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_step_end(Context& ctx) override;

 private:
  Options options_;
  /// The multiples that have had their turn.
  std::int64_t rounds_ = -1;
};

}  // namespace fulmen
