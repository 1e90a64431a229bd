#pragma once

#include <memory>
#include <vector>

#include "base/core/resources.h"
#include "distributed/comm/communicator_job.h"
#include "distributed/launch/job_plan.h"
#include "train/loop/hand_back.h"

namespace fulmen::detail {

/// A callback or a logger that takes part unless the user adds one that `stands_in` for it.
template <class Base>
struct Default {
  std::shared_ptr<Base> made;
  bool (*stands_in)(const Base&);
};

/// These are defined above the callbacks and loggers, of which the trainer knows nothing.
std::vector<Default<Callback>> default_callbacks(const TrainerOptions& options);
std::vector<Default<Logger>> default_loggers(const TrainerOptions& options);

/// What lasts from one call of a Trainer to the next.
struct TrainerState {
  explicit TrainerState(TrainerOptions given);

  /// The group of this process, started or joined if need be. Under `ddp_spawn` it is a group of one.
  Group& group();
  Participants participants(ModelBase& model, Hooks* data_module) const;
  /// Keeps a call's result, and lets a signal that it caught take effect.
  void conclude(Stage stage, const Participants& participants, Outcome& outcome);

  const TrainerOptions options;
  /// Null without the `communicator` option.
  const CommunicatorJob::Pointer own_job;
  const JobPlan plan;
  std::vector<std::shared_ptr<Callback>> callbacks;
  std::vector<std::shared_ptr<Logger>> loggers;
  const std::vector<Default<Callback>> standard_callbacks;
  const std::vector<Default<Logger>> standard_loggers;

  Group alone;
  FitResult last_fit;
  /// For `save_checkpoint`. The participants are only there while none of their `lifetimes` has expired.
  struct FinishedFit {
    FinalState state;
    std::int64_t fingerprint;
    Participants participants;
    std::vector<std::weak_ptr<const bool>> lifetimes;
  };
  std::optional<FinishedFit> finished_fit;
  Metrics latest_metrics;
  bool busy = false;
};

/// Marks a Trainer as being in a call.
class Busy {
 public:
  explicit Busy(TrainerState& trainer) : trainer_(trainer) {
    if (std::exchange(trainer.busy, true)) {
      throw Error(
          "this Trainer is in a call already; use the Context in hooks, and finish a stepper before the next "
          "call");
    }
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() { trainer_.busy = false; }

 private:
  TrainerState& trainer_;
  StandardStreamGuard streams_;
};

}  // namespace fulmen::detail
