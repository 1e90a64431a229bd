#pragma once

#include <variant>

#include "base/core/profiler.h"
#include "train/metrics/collected_rows.h"
#include "train/metrics/epoch_metrics.h"
#include "train/metrics/latest_metrics.h"
#include "train/metrics/logger_set.h"
#include "train/progress.h"

namespace fulmen::detail {

/// Where in the loops something is logged or collected.
struct LogSite {
  bool evaluating = false;
  bool in_batch = false;
  BatchPlace batch = {};
  /// What tells this loader's names from those of the others, if there are any.
  std::string suffix = {};
};

/// The way of logged and collected values: from a step, across ranks, to the callbacks and the loggers. What
/// is called "reduce" is collective.
class MetricLog {
 public:
  using Number = std::variant<double, at::Tensor>;

  MetricLog(Stage stage, Group& group, const Progress& progress, const LoggerSet& loggers, Profiler& profiler)
      : stage_(stage), group_(group), progress_(progress), loggers_(loggers), profiler_(profiler) {}

  void log(const LogSite& site, const std::string& name, const Number& value, const LogOptions& options);
  void log_metric(const LogSite& site, const std::string& name, Metric metric, const LogOptions& options);
  /// `Stepper::log`. It is reduced and closed with the next step.
  void log_between_steps(const std::string& name, double value) {
    between_steps_.open(name, {}).add(value, 1);
  }
  CollectedRows& collected() { return evaluation_.collected; }

  const LatestMetrics& latest() const { return latest_; }
  /// Large outputs stay out of checkpoints, unless the program has read them `between_evaluations`. After a
  /// resume that lacks some, this warns.
  const Outputs& outputs(bool between_evaluations = false);
  /// What the sanity check logged, if there was one.
  const std::optional<Metrics>& sanity_check_metrics() const { return sanity_check_metrics_; }

  // A batch's weight in means is its samples, unless its step sets another. Logged means wait until it is
  // fixed.
  void open_loss_weight(std::int64_t samples);
  void set_loss_weight(double weight);
  bool has_default_weight() const { return has_default_weight_; }
  /// Whether the step has logged a value that this weight will weigh against other batches.
  bool awaits_weight_for_a_mean() const;
  void fix_loss_weight();
  double loss_weight() const { return weight_; }
  bool loss_weight_is_fixed() const { return weight_is_fixed_; }

  // A training step. Several ranks reduce it before they close it.
  void clear_step_row() { step_row_ = {}; }
  /// `piggybacked_values` travel along, to save an exchange of their own. It returns their sums.
  std::vector<double> reduce_step(const at::Device& device, std::vector<double> piggybacked_values);
  void close_step();
  void discard_step() {
    step_ = {};
    waiting_.clear();
  }
  void write_step_row() { write_row(step_row_); }

  // A training epoch.
  void reduce_epoch() { reduce(training_, epoch_row_); }
  void write_epoch_row() { write_row(epoch_row_); }
  EpochMetrics::Mark mark_epoch() const { return training_.mark(); }
  void rewind_epoch(const EpochMetrics::Mark& mark) { training_.rewind(mark); }

  // An evaluation.
  void begin_evaluation() { evaluation_.earlier_outputs = std::exchange(outputs_, {}); }
  void reduce_evaluation_batches();
  void reduce_evaluation();
  /// Writes the evaluation's row, and returns all that it logged on epoch.
  Metrics end_evaluation();
  void abandon_evaluation() { outputs_ = std::exchange(evaluation_, {}).earlier_outputs; }

  // Between these, no row is written, and no value is kept.
  void begin_sanity_check() { before_sanity_check_ = latest_; }
  void end_sanity_check();

  void save(Checkpoint& state) const;
  void restore(const LoadedCheckpoint& saved);

 private:
  struct WaitingMean {
    Accumulators* target;
    std::string name;
    MetricRoute route;
    Number value;
    bool spans_batches;
  };

  struct LatestOutputs {
    Outputs kept;
    /// The names of those that a resume did not get back.
    std::vector<std::string> lost;
  };

  struct Evaluation {
    EpochMetrics epoch;
    std::map<BatchPlace, Accumulators> steps;
    CollectedRows collected;
    Accumulators results;
    Accumulators row;
    LatestOutputs earlier_outputs;
  };

  EpochMetrics& epoch_of(const LogSite& site) { return site.evaluating ? evaluation_.epoch : training_; }
  Accumulators reduce(EpochMetrics& epoch, Accumulators& row);
  void write_row(Accumulators& row, std::optional<std::int64_t> step = std::nullopt);

  Stage stage_;
  Group& group_;
  const Progress& progress_;
  const LoggerSet& loggers_;
  Profiler& profiler_;
  MetricReducer step_reducer_{group_, "the exchange between steps"};
  MetricReducer loop_reducer_{group_, "the reduction of what the loop has logged"};
  MetricReducer epoch_reducer_{group_, "the reduction of logged values"};

  double weight_ = 1;
  bool has_default_weight_ = true;
  bool weight_is_fixed_ = true;
  std::vector<WaitingMean> waiting_;

  // Logged on this rank, and not yet reduced.
  Accumulators step_;
  Accumulators between_steps_;
  EpochMetrics training_;
  Evaluation evaluation_;

  // Reduced, and so the same on every rank. A row is what the loggers have yet to get.
  LatestMetrics latest_;
  LatestOutputs outputs_;
  Accumulators step_row_;
  Accumulators epoch_row_;
  /// The step that loggers give to the next evaluation batch.
  std::int64_t evaluation_steps_ = 0;

  bool outputs_are_read_later_ = false;
  std::optional<LatestMetrics> before_sanity_check_;
  std::optional<Metrics> sanity_check_metrics_;
};

}  // namespace fulmen::detail
