#pragma once

#include <chrono>
#include <memory>
#include <string>

#include <fulmen/core/options.h>
#include <fulmen/trainer/logger.h>

// Link with fulmen::mlflow.
namespace fulmen {

struct MLFlowLoggerOptions {
  /// How long the end of a call waits for what has not been delivered.
  std::chrono::duration<double> close_timeout = std::chrono::seconds(10);
  /// It is created if need be.
  std::string experiment_name = "fulmen";
  /// The values that may wait for the server. Past that, the oldest are dropped.
  Count max_queue = 100'000;
  /// By default the name of the run's folder.
  std::string run_name = {};
  /// Such as "http://localhost:5000". By default MLFLOW_TRACKING_URI.
  std::string tracking_uri = {};
};

/// Sends metrics and hyperparameters to an MLflow server, from a thread of its own: a server that is slow or
/// down neither stalls nor ends training, and a warning says what did not arrive. A resume logs to the same
/// MLflow run.
///
/// Credentials come from MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, so
/// that no saved config holds them. A character that MLflow refuses in a name is spelt in hex: "a,b" becomes
/// "a_2C_b".
class MLFlowLogger : public Logger {
 public:
  using Options = MLFlowLoggerOptions;
  explicit MLFlowLogger(Options options = {});
  ~MLFlowLogger() override;

  void open(const LogTarget& target) override;
  void log_hyperparams(const Value& hyperparameters) override;
  void log_metrics(const Metrics& metrics, std::int64_t step) override;
  void close(RunStatus status) override;

 private:
  class Uploader;

  Options options_;
  /// A tag of the MLflow run. Unlike its id, it is known before the server has answered.
  std::string run_key_;
  std::unique_ptr<Uploader> uploader_;
};

}  // namespace fulmen
