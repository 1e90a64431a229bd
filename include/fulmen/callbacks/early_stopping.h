#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct EarlyStoppingOptions {
  /// Whether NaN or an infinity stops the fit.
  bool check_finite = true;
  /// By default it checks at the end of the epoch if that has one validation, and else after each.
  std::optional<bool> check_on_train_epoch_end = std::nullopt;
  /// A score worse than this stops the fit.
  std::optional<double> divergence_threshold = std::nullopt;
  /// A gain of this much or less is no improvement.
  double min_delta = 0;
  /// Required.
  std::optional<Monitor> monitor = std::nullopt;
  /// The checks without improvement after which it stops.
  Count patience = 3;
  /// A score better than this stops the fit.
  std::optional<double> stopping_threshold = std::nullopt;
  /// Whether a metric that has not been logged is an error. If not, the check is left out.
  bool strict = true;
};

/// The numbers are those of Lightning's checkpoints.
enum class EarlyStoppingReason : std::uint8_t {
  /// It has not asked to stop.
  not_stopped = 0,
  /// The score has reached `stopping_threshold`.
  stopping_threshold = 1,
  /// The score is worse than `divergence_threshold`.
  divergence_threshold = 2,
  /// The score has not improved in `patience` measurements.
  patience_exhausted = 3,
  /// The score is NaN or infinite.
  non_finite_metric = 4,
};

/// Stops a fit whose metric no longer improves. Each measurement counts once. If the metric recovers while
/// `min_epochs` or `min_steps` holds the request back, it withdraws it.
class EarlyStopping : public Callback {
 public:
  using Options = EarlyStoppingOptions;
  explicit EarlyStopping(Options options);

  /// The best value of the monitor so far.
  double best_score() const { return state_.best_score; }
  /// The measurements since it last improved.
  std::int64_t wait_count() const { return state_.wait_count; }
  /// The last epoch in which it asked to stop, or 0.
  std::int64_t stopped_epoch() const { return state_.stopped_epoch; }
  /// Why it has asked to stop, if it has.
  EarlyStoppingReason stopping_reason() const { return state_.stopping_reason; }

  CallbackOrder order() const override { return CallbackOrder::monitor; }
  std::optional<Monitor> score_monitor() const override { return monitor_; }
  std::string state_key() const override;
  Value save_state() const override;
  void load_state(const Value& state) override;

  void setup(Context& ctx) override;
  void on_load_checkpoint(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_validation_end(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  void on_train_end(Context& ctx) override;

 private:
  bool checks_at_epoch_end(const Context& ctx) const;
  /// Throws if the metric should have been logged by now.
  std::optional<Measurement> latest(Context& ctx) const;
  void check(Context& ctx);

  Options options_;
  Monitor monitor_;

  struct State {
    std::int64_t wait_count = 0;
    std::int64_t stopped_epoch = 0;
    double best_score = 0;
    EarlyStoppingReason stopping_reason = EarlyStoppingReason::not_stopped;
    std::optional<std::string> stopping_reason_message = std::nullopt;
    /// When the value that it last checked was measured.
    std::int64_t checked_at = -1;
    FULMEN_FIELDS(wait_count, stopped_epoch, best_score, stopping_reason, stopping_reason_message, checked_at)
  } state_;
};

}  // namespace fulmen
