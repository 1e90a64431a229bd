#pragma once

#include <filesystem>
#include <memory>
#include <utility>

#include <fulmen/trainer/context.h>
#include <fulmen/trainer/data_module.h>
#include <fulmen/trainer/results.h>

namespace fulmen {

namespace detail {
struct TrainerState;
/// A trial only shows whether a batch fits the model, and uses up no random numbers.
enum class Prediction : std::uint8_t { real, trial };
}  // namespace detail

/// What all steppers have, whatever their batches.
class StepperBase {
 public:
  StepperBase(StepperBase&& other) noexcept;
  StepperBase& operator=(StepperBase&& other) noexcept;
  /// Without `finish`, it waits for a checkpoint that is being written, and runs no hook.
  ~StepperBase();

  /// Whether a maximum is reached or a stop request is in force. It is for your loop to act on.
  bool should_stop() const;
  std::int64_t global_step() const;
  const Metrics& callback_metrics() const;
  Context& context() const;

  /// Logs a value of your own loop, such as a residual, without communicating. The next call that all ranks
  /// make gives the mean of those that logged it to `callback_metrics`, and to the loggers in a row of its
  /// own.
  void log(const std::string& name, double value);

  /// Ends an epoch: its metrics, hooks and schedulers. A program that has no epochs need not call it.
  void end_epoch();
  std::filesystem::path save_checkpoint(const std::filesystem::path& path, const SaveOptions& options = {});
  /// Ends the fit. Nothing else may be called after it.
  FitResult finish();

 protected:
  StepperBase(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options);
  at::Tensor step_any(detail::AnyBatch batch);
  EvalResult validate_any(const std::vector<detail::SourcePtr>& sources);
  Outputs predict_any(const detail::AnyBatch& batch, detail::Prediction kind = detail::Prediction::real);

 private:
  struct State;
  State& state() const;

  std::unique_ptr<State> state_;
};

/// A fit whose loop is yours. Every rank must make the same calls, apart from `log` and `predict`. The
/// Trainer and the model must outlive it.
template <class TrainBatch = torch::data::Example<>, class EvalBatch = TrainBatch>
class Stepper : public StepperBase {
 public:
  /// Trains on one batch, with all its hooks, and returns `ctx.loss()`. On the CPU, a loss that is not finite
  /// makes every rank throw `StepRefused`.
  at::Tensor step(TrainBatch batch) { return step_any(detail::AnyBatch::of(std::move(batch))); }

  /// Validates as `fit` would, so that early stopping and checkpoints act on it.
  EvalResult validate(const Loaders<EvalBatch>& loaders) { return validate_any(loaders.detail_sources()); }

  /// Returns what `predict_step` collects for this batch, on the model's device. It runs in evaluation mode,
  /// with the averaged weights if there are any, and without hooks. Any rank may call it at any time between
  /// steps: it changes nothing of the fit, even if it throws. It draws random numbers from a generator of its
  /// own, which differs between ranks and is saved.
  Outputs predict(EvalBatch batch) { return predict_any(detail::AnyBatch::of(std::move(batch))); }

 private:
  friend class Trainer;
  Stepper(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options)
      : StepperBase(trainer, model, options) {}
};

}  // namespace fulmen
