#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct ProgressBarOptions {
  /// Batches between looks at the clock; 0 turns the bar off. By default 1, or 20 on Colab, which fast output
  /// crashes.
  std::optional<Count> refresh_rate = std::nullopt;
};

/// Shows progress on rank 0's standard output, and a table after `validate` and `test`. A terminal gets one
/// line, redrawn ten times a second; a file or a pipe gets a plain line for each epoch, and at least one in
/// 30 seconds.
class ProgressBar : public Callback {
 public:
  using Options = ProgressBarOptions;
  explicit ProgressBar(const Options& options = {});

  /// The option of that name, as it is in force.
  std::int64_t refresh_rate() const { return refresh_rate_; }

  void setup(Context& ctx) override;
  void on_exception(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_train_epoch_start(Context& ctx) override;
  void on_train_batch_end(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  void on_train_end(Context& ctx) override;
  void on_validation_start(Context& ctx) override;
  void on_validation_batch_end(Context& ctx) override;
  void on_validation_end(Context& ctx) override;
  void on_test_start(Context& ctx) override;
  void on_test_batch_end(Context& ctx) override;
  void on_test_end(Context& ctx) override;
  void on_predict_start(Context& ctx) override;
  void on_predict_batch_end(Context& ctx) override;
  void on_predict_end(Context& ctx) override;

 private:
  using Clock = std::chrono::steady_clock;

  struct Phase {
    std::string title;
    Clock::time_point start = Clock::now();
    Clock::time_point latest = start;
    /// Batches since `start`, and in all.
    std::int64_t timed = 0;
    std::int64_t done = 0;
    std::optional<std::int64_t> total = std::nullopt;
  };

  /// Returns whether it is time to draw.
  bool advance(const Context& ctx, Phase& phase);
  void draw(const Context& ctx, const Phase& phase, bool final);
  void evaluation_batch(const Context& ctx);
  void end_evaluation(const Context& ctx);

  std::int64_t refresh_rate_;
  bool active_ = false;
  bool terminal_ = false;
  Clock::time_point next_draw_;
  Phase training_;
  Phase evaluation_;
  std::vector<double> losses_;
};

}  // namespace fulmen
