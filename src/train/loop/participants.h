#pragma once

#include <fulmen/trainer/trainer.h>

#include "base/core/checkpoint.h"
#include "distributed/comm/group.h"

namespace fulmen::detail {

/// Something that has hooks.
struct Listener {
  Hooks* hooks;
  /// Its state's name in a checkpoint.
  std::string key;
  /// What the profiler calls it.
  std::string name;
  CallbackOrder order = CallbackOrder::ordinary;
};

/// The user's objects that take part in a call, and the state that the listeners among them have registered.
class Participants {
 public:
  /// `data_module` may be null.
  Participants(ModelBase& model, Hooks* data_module, std::vector<Callback*> callbacks,
               std::vector<Logger*> loggers);

  ModelBase& model() const { return model_; }
  /// The data module, the callbacks and, last, the model.
  const std::vector<Listener>& listeners() const { return listeners_; }
  const std::vector<Logger*>& loggers() const { return loggers_; }

  /// The keys of the callbacks that save checkpoints.
  std::vector<std::string> savers() const;
  std::optional<CheckpointInfo> best_checkpoint() const;

  /// `Context::score_monitor`.
  std::optional<Monitor> score_monitor() const;
  bool saves_on_exception() const;

  /// The model's state must be there already. Collective, unless a rank has died.
  void save(Checkpoint& state, Group& group) const;
  Value save_schemas() const;
  void load_schemas(const Value& schemas) const;
  /// Gives this rank its own values of the entries in which the ranks differed.
  void take_own_state(LoadedCheckpoint& saved) const;
  void restore(const Listener& listener, const LoadedCheckpoint& saved) const;
  void warn_of_unclaimed_state(const LoadedCheckpoint& saved) const;

  /// Returns a function that puts the state back to what it now is, except that of the savers.
  std::function<void()> undo_point() const;

 private:
  ModelBase& model_;
  Hooks* data_module_;
  std::vector<Listener> listeners_;
  std::vector<Logger*> loggers_;
};

}  // namespace fulmen::detail
