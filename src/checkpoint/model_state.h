#pragma once

#include <fulmen/trainer/model.h>

#include "checkpoint/module_state.h"
#include "core/snapshot.h"

namespace fulmen::detail {

/// The model's part of a checkpoint: its weights, hyperparameters and registered state, and which of its
/// modules are frozen or in evaluation mode.
class ModelState {
 public:
  ModelState(ModelBase& model, Stage stage) : model_(model), stage_(stage) {}

  /// Between these two, the whole model is in evaluation mode, and a checkpoint has its modes from before.
  void begin_evaluation();
  void end_evaluation() { set_evaluating_modules(model_, *std::exchange(modes_before_, std::nullopt)); }
  /// From now on, shapes may differ from those of a new model.
  void note_resize() { resized_ = true; }

  void save(Snapshot& state, Value weights) const;
  /// `edit` runs first, and may change the checkpoint.
  void restore(LoadedCheckpoint& saved, const std::function<void()>& edit);
  /// See `EpochCut`.
  void restore_weights_at_cut(const LoadedCheckpoint& saved) const;
  void restore_modes(const LoadedCheckpoint& saved) const;

 private:
  ModelBase& model_;
  Stage stage_;
  std::optional<NameSet> modes_before_;
  bool resized_ = false;
};

}  // namespace fulmen::detail
