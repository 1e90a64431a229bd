#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/trainer/logger.h>

namespace fulmen {

namespace detail {

class Worker;

/// A metric's history in a bounded number of points, each the mean of `stride` values.
struct Curve {
  std::vector<double> steps = {};
  std::vector<double> values = {};
  std::int64_t stride = 1;
  /// The values in the last point so far.
  std::int64_t filled = 0;
  FULMEN_FIELDS(steps, values, stride, filled)

  void add(double step, double value);
};

}  // namespace detail

/// Keeps "metrics.svg" in the run's folder up to date: the curves of a fit's first 48 metrics, with the best
/// checkpoint marked. "train_loss" and "val_loss" share a panel.
class SVGLogger : public Logger {
 public:
  SVGLogger();
  ~SVGLogger() override;

  void open(const LogTarget& target) override;
  void log_metrics(const Metrics& metrics, std::int64_t step) override;
  void log_best(const CheckpointInfo& best) override;
  void close(RunStatus status) override;

 private:
  void draw();

  std::map<std::string, detail::Curve> curves_;
  std::optional<std::int64_t> best_step_;
  std::filesystem::path path_;
  std::chrono::steady_clock::time_point next_draw_;
  std::unique_ptr<detail::Worker> worker_;
};

}  // namespace fulmen
