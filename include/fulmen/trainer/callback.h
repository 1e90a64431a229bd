#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <fulmen/trainer/hooks.h>
#include <fulmen/trainer/results.h>

namespace fulmen {

/// Callbacks run in this order, and otherwise in the order in which they were added.
enum class CallbackOrder : std::uint8_t {
  /// It runs first, in the order in which the callbacks were added.
  ordinary,
  /// From here on, `on_train_epoch_end` comes after the model's, and sees what that has logged. Likewise,
  /// `on_step_end` comes after everyone's `on_train_batch_end`.
  monitor,
  /// It runs last, and so saves what all others have done.
  checkpoint,
};

/// Hooks that are not the model's own. Add one with `trainer.add<T>(...)`.
class Callback : public Hooks {
 public:
  /// Where it runs among the callbacks.
  virtual CallbackOrder order() const { return CallbackOrder::ordinary; }

  /// If it is not empty, a Trainer refuses a second callback with the same role.
  virtual std::string sole_role() const { return {}; }

  /// For a callback that saves checkpoints: what "best" and `FitResult::best` should mean.
  virtual std::optional<CheckpointInfo> best_checkpoint() const { return std::nullopt; }
};

}  // namespace fulmen
