#pragma once

#include "train/loop/participants.h"
#include "train/runs/identity.h"

namespace fulmen::detail {

/// Finds out what the run is, and holds a checkpoint to that. Only rank 0 uses it.
class RunIdentity {
 public:
  RunIdentity(const Participants& participants, const TrainerOptions& trainer)
      : participants_(participants), trainer_(trainer) {}

  /// Before `setup`. `training` is null if the data is still to be asked for.
  WantedRun describe_call(Stage stage, const RunOptions& options, const Source* training);
  void note_data(const Source* training);
  void note_validation(const std::vector<SourcePtr>& sources);
  /// Once the fit has its loaders and its optimizers. If the run `was_picked` by its identity, it throws
  /// unless those fit too.
  void settle(const Value& optimizers, const LoadedCheckpoint& saved, bool was_picked);
  /// What makes the checkpoint's scores mean something else than today's, if anything does.
  std::optional<std::string> change_of_validation(const LoadedCheckpoint& saved) const;
  /// Throws if the checkpoint is from a model with another graph.
  void expect_same_graph(const LoadedCheckpoint& saved) const;

  /// `resized` says that parameters have changed their shapes.
  Identity all(bool resized) const;

 private:
  Identity of_model() const;
  /// Those facts by which another run can be told from this one.
  Identity comparable(Identity facts) const;

  const Participants& participants_;
  const TrainerOptions& trainer_;
  Identity given_;
  Identity settled_;
  Identity data_;
};

}  // namespace fulmen::detail
