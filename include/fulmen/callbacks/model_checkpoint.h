#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

namespace detail {
struct Retention;
}

struct ModelCheckpointOptions {
  /// Whether "{epoch}" gives "epoch=3" or "3".
  bool auto_insert_metric_name = true;
  /// Whether a thread writes the files, from a copy of the state. If not, there is no copy, and training
  /// waits.
  bool background = true;
  /// By default "checkpoints" in the run's folder.
  std::filesystem::path dirpath = {};
  /// Whether a name that is taken gets "-v1". If not, that file is overwritten, whoever wrote it.
  bool enable_version_counter = true;
  /// Saves in every n-th epoch, and with 0 never. It is 1 unless another trigger is set; set one at most.
  std::optional<Count> every_n_epochs = std::nullopt;
  /// A trigger: saves after every n-th optimizer step.
  std::optional<Count> every_n_train_steps = std::nullopt;
  /// Takes `epoch`, `step` and logged metrics, with Python's format specifications: "{step}-{val_loss:.2f}".
  /// The file waits until a validation's metrics are those of its weights.
  std::string filename = "{epoch}-{step}";
  /// What ranks the files. A save waits until that is measured on the present weights. With none, it keeps
  /// the latest file. If it saves in every epoch, it also keeps the best by `Context::score_monitor`.
  std::optional<Monitor> monitor = std::nullopt;
  /// Whether "last.ckpt" holds the latest state: that of each chance to save, and of the end of training.
  bool save_last = false;
  /// By default it saves at the end of the epoch if that has one validation, and else after each.
  std::optional<bool> save_on_train_epoch_end = std::nullopt;
  /// The files to keep; -1 is all. More than 1 needs a monitor.
  Count save_top_k = 1;
  /// Leaves out what only a resume needs.
  bool save_weights_only = false;
  /// A trigger: saves when this much training time has passed since the last.
  std::optional<std::chrono::duration<double>> train_time_interval = std::nullopt;
};

/// Saves checkpoints and keeps the best. If no file has the weights with which the fit ends, it saves them as
/// "last.ckpt". It deletes only files that its run wrote, and never one that was
/// given as `ckpt_path`. Paths are those of rank 0's machine, and the same on every rank.
///
/// A stepper's epoch need not end. So if this is its only such callback, and goes by epochs, it also writes
/// "last.ckpt" every 10 minutes.
class ModelCheckpoint : public Callback {
 public:
  using Options = ModelCheckpointOptions;
  explicit ModelCheckpoint(Options options = {});

  /// Empty until something is saved.
  std::filesystem::path best_model_path() const;
  /// The file of `save_last`, once there is one.
  const std::filesystem::path& last_model_path() const { return state_.last.path; }
  /// These two are empty without a monitor. NaN counts as the worst score.
  std::optional<double> best_model_score() const;
  std::map<std::filesystem::path, double> best_k_models() const;

  CallbackOrder order() const override { return CallbackOrder::checkpoint; }
  std::optional<CheckpointInfo> best_checkpoint() const override;
  std::optional<Monitor> score_monitor() const override { return options_.monitor; }
  std::string state_key() const override;
  Value save_state() const override;
  void load_state(const Value& state) override;

  void setup(Context& ctx) override;
  void teardown(Context& ctx) override;
  void on_load_checkpoint(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_step_end(Context& ctx) override;
  void on_validation_end(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  void on_train_end(Context& ctx) override;
  void on_fit_end(Context& ctx) override;

 private:
  std::int64_t every_n_epochs() const;
  bool saves_anything() const { return options_.save_top_k != 0 || options_.save_last; }
  bool saves_at_epoch_end(const Context& ctx) const;
  bool has_step_trigger() const;
  /// Whether so much training time has passed since this last returned true.
  bool has_passed(std::chrono::duration<double> interval, const Context& ctx);
  detail::Retention retention() const;
  /// Tells its files in the run's list from those of others.
  std::string owner() const;
  void recall_files(const std::vector<SavedFile>& listed);
  /// The first of the metrics that a save needs that has not been logged. Throws if it should have been.
  std::optional<std::string> missing_metric(Context& ctx) const;
  void save_for_epoch(Context& ctx);
  void save_if_due(Context& ctx);
  void save_if_good(Context& ctx);
  void save_last_if_wanted(Context& ctx);
  void save_last(Context& ctx);
  /// The present moment, as a file would have it.
  CheckpointInfo present(Context& ctx) const;
  void save(Context& ctx, const std::string& name, const std::string& role,
            std::vector<std::filesystem::path> replaces, CheckpointInfo& file) const;

  Options options_;

  struct State {
    CheckpointInfo last = {};
    /// What ranks the files, if the options have no monitor.
    std::string ranked_by = {};
    bool maximizes = false;
    std::int64_t saved_step = -1;
    double saved_seconds = 0;
    /// Whether every metric has had its chance to be logged.
    bool metrics_due = false;
    /// Whether a trigger has fired, and waits for its metrics.
    bool save_due = false;
    FULMEN_FIELDS(last, ranked_by, maximizes, saved_step, saved_seconds, metrics_due, save_due)
  } state_;
  /// Oldest first.
  std::vector<CheckpointInfo> kept_;
  std::filesystem::path folder_;
  std::vector<std::string> needed_metrics_;
  bool fitting_ = false;
};

}  // namespace fulmen
