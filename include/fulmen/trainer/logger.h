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
  std::filesystem::path log_dir = {};
  LogMode mode = LogMode::start;
  /// On a resume, the folder that has the run's earlier logs: `log_dir`, another one, or empty.
  std::filesystem::path previous_dir = {};
  /// Whether an earlier fit has used `log_dir`. If none has, the logs there are of evaluations, and stay.
  bool used_by_fit = true;
};

enum class RunStatus : std::uint8_t { finished, interrupted, failed };

/// Gets what is logged, on rank 0 only, between `open` and `close`. Add one with `trainer.add<T>(...)`.
class Logger : public Stateful {
 public:
  virtual void open(const LogTarget& /*target*/) {}
  virtual void log_hyperparams(const Value& /*hyperparameters*/) {}
  /// One row, which includes "epoch". `step` counts optimizer steps from 0. Metrics that were logged as
  /// "epoch" and "step" come as "epoch_" and "step_".
  virtual void log_metrics(const Metrics& metrics, std::int64_t step) = 0;
  virtual void log_histogram(const std::string& /*name*/, const at::Tensor& /*values*/,
                             std::int64_t /*step*/) {}
  /// `image` holds bytes, as height, width and 1, 3 or 4 channels.
  virtual void log_image(const std::string& /*name*/, const at::Tensor& /*image*/, std::int64_t /*step*/) {}
  virtual void log_text(const std::string& /*name*/, const std::string& /*text*/, std::int64_t /*step*/) {}
  /// Called with each checkpoint, with the best one so far.
  virtual void log_best(const CheckpointInfo& /*best*/) {}
  /// Called before each checkpoint: what the state refers to must be in the files.
  virtual void flush() {}
  virtual void close(RunStatus /*status*/) {}
};

}  // namespace fulmen
