#pragma once

#include <chrono>
#include <cstdint>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

// Callbacks that log something about the training itself.
namespace fulmen {

struct LearningRateMonitorOptions {
  /// Whether rates are logged at each optimizer step, or at the start of each epoch.
  Interval logging_interval = Interval::step;
};

/// Logs each rate as it is about to be used: as "lr", with "/optimizerN" and "/groupN" where there are
/// several.
class LearningRateMonitor : public Callback {
 public:
  using Options = LearningRateMonitorOptions;
  explicit LearningRateMonitor(const Options& options = {}) : options_(options) {}

  void on_train_epoch_start(Context& ctx) override;
  void on_before_optimizer_step(Context& ctx) override;

 private:
  Options options_;
};

/// Logs the accelerator's statistics as "device/NAME" with each row of the loggers: the highest of all ranks.
class DeviceStatsMonitor : public Callback {
 public:
  void on_train_batch_end(Context& ctx) override;

 private:
  bool told_of_none_ = false;
};

/// Logs "throughput/samples_per_second", of all ranks, and "throughput/batches_per_second" with each row of
/// the loggers. Time between epochs and in validation does not count.
class ThroughputMonitor : public Callback {
 public:
  void on_train_start(Context& ctx) override;
  void on_train_epoch_start(Context& ctx) override;
  void on_validation_end(Context& ctx) override;
  void on_train_batch_end(Context& ctx) override;

 private:
  std::chrono::steady_clock::time_point mark_;
  std::chrono::duration<double> time_{};
  std::int64_t samples_ = 0;
  std::int64_t batches_ = 0;
};

}  // namespace fulmen
