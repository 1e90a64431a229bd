#pragma once

#include <filesystem>
#include <functional>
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

/// A stepper whose model is one of these may have to begin without its weights.
class LazyModel {
 public:
  virtual ~LazyModel() = default;
  /// Whether it has yet to take its sizes or its scales from the training data.
  virtual bool awaits_data() const = 0;
};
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
  /// The optimizer steps that the run has taken.
  std::int64_t global_step() const;
  /// The latest value of everything that was logged.
  const Metrics& callback_metrics() const;
  /// What the hooks see.
  Context& context() const;

  /// Logs a value of your own loop, such as a residual, without communicating. The next call that all ranks
  /// make gives the mean of those that logged it to `callback_metrics`, and to the loggers in a row of its
  /// own.
  void log(const std::string& name, double value);

  /// Takes the step that `forward` has begun, with all its hooks. `dy` is the gradient of your loss with
  /// respect to this rank's outputs, so the ranks' parts add up. If it is not finite, that is a `StepRefused`
  /// as in `step`.
  void backward(const Outputs& dy);
  void backward(const at::Tensor& dy) { backward(Outputs{{"", dy}}); }

  /// Ends an epoch: its metrics, hooks and schedulers. A program that has no epochs need not call it.
  void end_epoch();
  /// Collective. Writes a checkpoint, and returns its path.
  std::filesystem::path save_checkpoint(const std::filesystem::path& path, const SaveOptions& options = {});
  /// Ends the fit. Nothing else may be called after it.
  FitResult finish();

 protected:
  StepperBase(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options);
  at::Tensor step_any(detail::AnyBatch batch);
  EvalResult validate_any(const std::vector<detail::SourcePtr>& sources);
  Outputs predict_any(const detail::AnyBatch& batch, detail::Prediction kind = detail::Prediction::real);
  Outputs forward_any(const detail::AnyBatch& batch);
  /// These two give a result for each tensor of `batch`. An empty name stands for the only output, or else
  /// for "output".
  std::vector<at::Tensor> input_gradient_any(const detail::AnyBatch& batch, const Outputs& dy);
  std::vector<at::Tensor> jacobian_any(const detail::AnyBatch& batch, const std::string& output);

  /// Whether it has finished, or an exception has ended its fit.
  bool has_ended() const;
  /// False while a `LazyModel` awaits its data. Then only `log`, `begin` and the queries may be called.
  bool has_begun() const;
  /// Collective. `show_data` makes the model ready. If it throws, the stepper waits on.
  void begin(const std::function<void(Context&)>& show_data);

  /// Keeps the model as `predict` has it, until the next call that needs it otherwise.
  void hold_evaluation();
  /// While that holds, any number of threads may call this. `work` has the run's kernels and precision.
  void run_inference(c10::function_ref<void()> work) const;

 private:
  struct State;
  State& state() const;
  /// Throws the `refusal` if there is one, and otherwise gives the step's loss.
  at::Tensor end_step(const std::optional<std::string>& refusal);

  std::unique_ptr<State> state_;
};

/// A fit whose loop is yours. Every rank must make the same calls, apart from `log`, `predict`,
/// `input_gradient` and `jacobian`. The Trainer and the model must outlive it.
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

  /// The product of `dy` with the Jacobian of `predict`, as an adjoint needs it. Each tensor of the batch is
  /// replaced by its gradient, which is undefined if the outputs have none for it. It leaves the fit as it
  /// is, and draws the random numbers that the next `predict` will.
  EvalBatch input_gradient(const EvalBatch& batch, const Outputs& dy) {
    return with_tensors(batch, input_gradient_any(detail::AnyBatch::of(batch), dy));
  }
  EvalBatch input_gradient(const EvalBatch& batch, const at::Tensor& dy) {
    return input_gradient(batch, Outputs{{"", dy}});
  }

  /// The same with each sample's whole matrix, in the shape [samples, output..., input...]. It takes
  /// two backward passes for each value of a sample's output. Throws if one sample's output depends on
  /// another's input.
  EvalBatch jacobian(const EvalBatch& batch, const std::string& output = {}) {
    return with_tensors(batch, jacobian_any(detail::AnyBatch::of(batch), output));
  }

  /// Begins a step whose loss you compute yourself: it returns what `predict_step` collects in training mode.
  /// It changes nothing of the fit. `backward` runs the batch again, with the same dropout.
  Outputs forward(TrainBatch batch)
    requires std::same_as<TrainBatch, EvalBatch>
  {
    return forward_any(detail::AnyBatch::of(std::move(batch)));
  }

 private:
  friend class Trainer;
  Stepper(detail::TrainerState& trainer, ModelBase& model, const RunOptions& options)
      : StepperBase(trainer, model, options) {}

  static EvalBatch with_tensors(EvalBatch batch, const std::vector<at::Tensor>& tensors) {
    auto next = tensors.begin();
    detail::for_each_tensor(batch, [&](at::Tensor& tensor) { tensor = *next++; });
    return batch;
  }
};

}  // namespace fulmen
