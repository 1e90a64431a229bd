#pragma once

#include <cstdint>
#include <memory>

#include <fulmen/trainer/logger.h>

namespace fulmen {

/// Writes an event file for TensorBoard in the run's folder. A resume drops what came after its checkpoint,
/// so curves stay single.
class TensorBoardLogger : public Logger {
 public:
  TensorBoardLogger();
  ~TensorBoardLogger() override;

  void open(const LogTarget& target) override;
  void log_hyperparams(const Value& hyperparameters) override;
  void log_metrics(const Metrics& metrics, std::int64_t step) override;
  void log_histogram(const std::string& name, const at::Tensor& values, std::int64_t step) override;
  void log_image(const std::string& name, const at::Tensor& image, std::int64_t step) override;
  void log_text(const std::string& name, const std::string& text, std::int64_t step) override;
  void flush() override;
  void close(RunStatus status) override;

 private:
  struct File;
  void write_event(const std::string& contents, std::int64_t step);

  std::int64_t bytes_ = 0;
  bool continued_ = false;
  std::unique_ptr<File> file_;
};

}  // namespace fulmen
