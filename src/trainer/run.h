#pragma once

#include <chrono>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <fulmen/trainer/trainer.h>

#include "checkpoint/run_folder.h"
#include "devices/numerics.h"
#include "devices/residence.h"
#include "distributed/gradient_sync.h"
#include "distributed/group.h"
#include "distributed/job_plan.h"
#include "metrics/board.h"
#include "metrics/totals.h"
#include "trainer/process_settings.h"
#include "trainer/profiler.h"
#include "trainer/progress.h"

// The state of one call of the Trainer. The other files of this folder are functions on it.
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

/// Who takes part in a call.
struct Cast {
  ModelBase& model;
  /// The data module, the callbacks and, last, the model.
  std::vector<Listener> listeners;
  std::vector<Logger*> loggers;
};

/// A loader in use.
struct Feed {
  SourcePtr source;
  std::optional<std::int64_t> limit;
  std::unique_ptr<Reader> reader;
};

/// What `log` and `collect` may do at the moment.
enum class Scope : std::uint8_t { none, train_epoch, train_batch, eval_epoch, eval_batch };

/// What is happening at the moment.
struct Now {
  Scope scope = Scope::none;
  const Share* share = nullptr;
  std::int64_t batch_idx = 0;
  std::int64_t dataloader_idx = 0;
  bool evaluating = false;
  bool sanity_checking = false;
  /// Whether `log` does nothing, as the step is being run again.
  bool muted = false;
  bool alone_on_rank_zero = false;
  /// Whether a rank without samples is waiting to hear if this step needs it.
  bool rank_on_standby = false;
  /// During an evaluation, the modules that were in evaluation mode before it.
  const std::set<std::string>* evaluating_before = nullptr;
  Value* checkpoint = nullptr;
  std::exception_ptr exception = nullptr;
};

/// What an epoch has logged on this rank, and the row that it makes for the loggers.
struct EpochBook {
  Tallies tallies;
  MetricTotals totals;
  /// The results of `totals` at a checkpoint, in case no later batch says how to compute them.
  Tallies carried;
  /// The results so far, and those of them that the loggers have yet to get.
  Tallies posted;
  Tallies row;
};

struct Journal {
  Board board;
  Tallies step;
  Tallies step_row;
  EpochBook training;
  EpochBook evaluation;
  /// For evaluation batches that log on step, by their place in the pass.
  std::map<std::pair<std::int64_t, std::int64_t>, Tallies> evaluation_steps;

  struct Piece {
    std::int64_t dataloader_idx;
    std::int64_t batch_idx;
    at::Tensor rows;
  };
  std::map<std::string, std::vector<Piece>> collected;
  Outputs outputs;
};

struct Training {
  Optimizers optimizers;
  std::optional<GradScaler> scaler;
  /// This rank's samples in the batch, over the mean of all ranks.
  double weight = 1;
  at::Tensor loss;
  /// For manual optimization: whether the current step has stepped, and whether the gradients are averaged.
  bool stepped = false;
  bool synced = false;
};

struct Stop {
  /// This rank's requests, by who made them.
  std::map<std::string, std::string> requests;
  /// What the ranks have agreed on.
  std::optional<std::string> request;
  int signal = 0;
  std::optional<StopReason> reason;
  bool told_of_minimum = false;
};

struct Saves {
  struct Request {
    std::optional<AtomicFile> file;  // On rank 0.
    SaveOptions options;
  };
  std::vector<Request> requested;
  /// The resume state from just before a stop cut the epoch short.
  Value cut;
  std::future<void> writing;
};

struct Run {
  Run(TrainerOptions resolved, const JobPlan& plan, Group& ranks, Stage entry, Cast players, DataPlan given,
      RunOptions asked);

  TrainerOptions options;
  Group& group;
  const Stage stage;
  const Cast cast;
  const DataPlan data;
  const RunOptions request;

  ProcessSettings settings;
  Profiler profiler;
  Residence residence;
  Context context{*this};

  std::optional<RunFolder> folder;  // On rank 0.
  std::filesystem::path log_dir;
  std::vector<Logger*> open_loggers;

  Progress progress;
  /// When `progress.elapsed` was 0.
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();
  std::optional<Feed> train_feed;
  std::vector<Feed> eval_feeds;
  /// The epoch in which they were asked for.
  std::int64_t feeds_epoch = 0;
  /// Batches between validations, if those are not at the end of the epoch.
  std::optional<std::int64_t> validation_interval;

  Now now;
  /// The hook or step that is running, and whose it is.
  const char* where = "the Trainer";
  const Listener* listener = nullptr;

  Journal journal;
  Training training;
  GradientSync gradients{group};
  Stop stop;
  Saves saves;
};

/// Changes `run.now` for a scope.
class [[nodiscard]] Moment {
 public:
  Moment(Run& run, Scope scope) : now_(run.now), outer_(run.now) { now_.scope = scope; }
  Moment(const Moment&) = delete;
  Moment& operator=(const Moment&) = delete;
  ~Moment() { now_ = outer_; }

  Now* operator->() const { return &now_; }

 private:
  Now& now_;
  Now outer_;
};

struct Hook {
  void (Hooks::*method)(Context&);
  const char* name;
};
#define FULMEN_HOOK(name) ::fulmen::detail::Hook(&::fulmen::Hooks::name, #name)

enum class Audience : std::uint8_t { all, ordinary, monitors };

/// Calls a hook on the listeners, then takes the checkpoint that any of them asked for.
void call(Run& run, Hook hook, Audience audience = Audience::all);
void call_one(Run& run, Hook hook, const Listener& listener);

/// The context of the `training_step` that this thread is in, or null.
Context* training_context();

/// The model's side of a step.
struct ModelAccess {
  static at::Tensor training_step(Run& run);
  static void evaluation_step(Run& run, const char* name);
};

}  // namespace fulmen::detail
