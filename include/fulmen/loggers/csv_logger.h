#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>

#include <fulmen/trainer/logger.h>

namespace fulmen {

/// Writes "metrics.csv" and "hparams.yaml" in the run's folder. The columns are epoch, step and then the
/// metrics in alphabetical order. A name that a spreadsheet would take for a formula gets an apostrophe in
/// front.
class CSVLogger : public Logger {
 public:
  CSVLogger();
  ~CSVLogger() override;

  void open(const LogTarget& target) override;
  void log_hyperparams(const Value& hyperparameters) override;
  void log_metrics(const Metrics& metrics, std::int64_t step) override;
  void flush() override;
  void close(RunStatus status) override;

 private:
  struct File;

  /// As they stand in the header.
  std::set<std::string> columns_;
  std::int64_t rows_ = 0;
  std::unique_ptr<File> file_;
};

}  // namespace fulmen
