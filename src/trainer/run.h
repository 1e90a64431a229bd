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
#include "comm/group.h"
#include "devices/device_placement.h"
#include "devices/numerics.h"
#include "distributed/gradient_sync.h"
#include "launch/job_plan.h"
#include "metrics/board.h"
#include "metrics/totals.h"
#include "trainer/process_settings.h"
#include "trainer/profiler.h"
#include "trainer/progress.h"
#include "trainer/weight_swap.h"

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
  /// Their states' names in a checkpoint.
  std::vector<std::string> logger_keys;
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

  /// The batch's weight in means. Until its step has returned it may change, so logged means wait for it.
  double weight = 1;
  bool weight_is_final = true;
  struct Waiting {
    Tallies* target;
    std::string name;
    MetricRoute route;
    double number;
    at::Tensor on_device;
  };
  std::vector<Waiting> waiting;
  /// What the sanity check logged, if there was one.
  std::optional<Metrics> sanity_check;
};

/// The batches whose gradients wait for one optimizer step.
struct AccumulationGroup {
  /// What each loss was divided by: a guess at the weight of all batches and ranks, which all ranks share.
  double unit = 0;
  /// This rank's weights so far, and its losses times those if the optimizer wants the loss.
  double weight = 0;
  double loss = 0;
  FULMEN_FIELDS(unit, weight, loss)
};

/// How far a batch has come, for a checkpoint after an exception.
enum class StepPhase : std::uint8_t { none, forward, backward, stepped };

/// The run as it was at the start of a batch.
struct BatchMark {
  Progress progress;
  at::Generator generator;
  Tallies tallies;
  MetricTotals::Mark totals;
};

struct Training {
  Optimizers optimizers;
  /// Their groups as `configure_optimizers` gave them, with repeats.
  std::vector<std::vector<std::vector<at::Tensor>>> given_groups;
  /// The size of all groups when they were last looked over.
  std::size_t checked_size = 0;
  /// For each scheduler that follows a metric, when the value that it last got was measured.
  std::map<std::size_t, std::int64_t> observed;
  std::optional<GradScaler> scaler;
  AccumulationGroup group;
  at::Tensor loss;
  /// Whether the step has made a collective call, which its backward pass may answer.
  bool communicated = false;
  /// For manual optimization: whether the gradients are averaged, and the weight of all ranks, once it is
  /// asked.
  bool synced = false;
  std::optional<double> total_weight;

  /// The batches to accumulate from each epoch on, and before the first of those.
  std::map<std::int64_t, std::int64_t> accumulation_plan;
  std::optional<std::int64_t> first_accumulation;
  mutable std::optional<std::int64_t> estimated_steps;

  /// Leaves of this batch's graph that no optimizer holds.
  std::vector<at::Tensor> strays;
  bool told_of_strays = false;

  StepPhase phase = StepPhase::none;
  std::optional<BatchMark> group_start;
  std::optional<BatchMark> batch_start;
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
  DevicePlacement residence;
  WeightSwap swap{cast.model};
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

void notify(Run& run, Hook hook, Audience audience = Audience::all);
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
