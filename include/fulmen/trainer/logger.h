#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include <fulmen/core/metrics.h>
#include <fulmen/core/state.h>
#include <fulmen/trainer/results.h>

namespace fulmen {

enum class LogMode : std::uint8_t {
  /// A new run. Its folder may hold the files of an earlier one with the same name.
  start,
  /// The logger's state has been restored from a checkpoint. What was logged after that will come again.
  resume,
  /// An evaluation, in the folder of a run that has ended.
  append,
};

struct LogTarget {
  /// The run's folder.
  std::filesystem::path log_dir = {};
  /// Whether the logs begin or go on.
  LogMode mode = LogMode::start;
  /// On a resume, the folder that has the run's earlier logs: `log_dir`, another one, or empty.
  std::filesystem::path previous_dir = {};
  /// Whether an earlier fit has used `log_dir`. If none has, the logs there are of evaluations, and stay.
  bool used_by_fit = true;
};

enum class RunStatus : std::uint8_t {
  /// The call has reached its end.
  finished,
  /// A signal has stopped it.
  interrupted,
  /// An error has ended it.
  failed,
};

/// Gets what is logged, on rank 0 only, between `open` and `close`. Add one with `trainer.add<T>(...)`.
class Logger : public Stateful {
 public:
  /// Called as a call of the Trainer starts.
  virtual void open(const LogTarget& /*target*/) {}
  /// Gets what the model has passed to `save_hyperparameters`.
  virtual void log_hyperparams(const Value& /*hyperparameters*/) {}
  /// One row, which includes "epoch". `step` counts optimizer steps from 0. Metrics that were logged as
  /// "epoch" and "step" come as "epoch_" and "step_".
  virtual void log_metrics(const Metrics& metrics, std::int64_t step) = 0;
  /// Gets the values of `ctx.log_histogram`.
  virtual void log_histogram(const std::string& /*name*/, const at::Tensor& /*values*/,
                             std::int64_t /*step*/) {}
  /// `image` holds bytes, as height, width and 1, 3 or 4 channels.
  virtual void log_image(const std::string& /*name*/, const at::Tensor& /*image*/, std::int64_t /*step*/) {}
  /// Gets the text of `ctx.log_text`.
  virtual void log_text(const std::string& /*name*/, const std::string& /*text*/, std::int64_t /*step*/) {}
  /// Called with each checkpoint, with the best one so far.
  virtual void log_best(const CheckpointInfo& /*best*/) {}
  /// Called before each checkpoint: what the state refers to must be in the files.
  virtual void flush() {}
  /// Called as the call ends, after an error too.
  virtual void close(RunStatus /*status*/) {}
};

}  // namespace fulmen
