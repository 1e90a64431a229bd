#pragma once

#include <deque>
#include <filesystem>
#include <optional>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

// Callbacks for when training goes wrong.
namespace fulmen {

struct SpikeDetectionOptions {
  /// A spike exceeds the recent mean by more than this.
  std::optional<double> atol = std::nullopt;
  /// And by more than this many times the mean's size. With neither, only NaN and infinities count.
  std::optional<double> rtol = 2;
  /// Batches at the start in which nothing counts as a spike.
  Count warmup = 1;
  /// The batches in the recent mean.
  Count window = 10;
};

/// Throws on every rank if the loss of all ranks spikes, or is not finite. Under automatic optimization that
/// is before the weights change. It reads the loss, so each step waits for the device.
class SpikeDetection : public Callback {
 public:
  using Options = SpikeDetectionOptions;
  explicit SpikeDetection(const Options& options = {});

  void setup(Context& ctx) override;
  void on_train_batch_start(Context& ctx) override;
  void on_after_backward(Context& ctx) override;
  void on_train_batch_end(Context& ctx) override;

 private:
  void check(Context& ctx);

  Options options_;
  std::deque<double> recent_;
  std::int64_t batches_ = 0;
  bool checked_ = false;
};

struct OnExceptionCheckpointOptions {
  /// By default "checkpoints" in the run's folder.
  std::filesystem::path dirpath = {};
  /// The name, without ".ckpt".
  std::string filename = "on_exception";
};

/// Saves a checkpoint when an exception ends a fit; "last" then finds it. The resumed run does the failed
/// step again, unless the optimizer had taken it. If a rank has died, the file has rank 0's per-rank state
/// only.
class OnExceptionCheckpoint : public Callback {
 public:
  using Options = OnExceptionCheckpointOptions;
  explicit OnExceptionCheckpoint(Options options = {});

  CallbackOrder order() const override { return CallbackOrder::checkpoint; }
  bool saves_on_exception() const override { return true; }
  void setup(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_exception(Context& ctx) override;

 private:
  Options options_;
  std::optional<std::int64_t> first_step_;
};

}  // namespace fulmen
