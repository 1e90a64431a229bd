#pragma once

#include <memory>

#include <torch/data/example.h>
#include <torch/nn/module.h>

#include <fulmen/optim/optimizers.h>
#include <fulmen/trainer/context.h>
#include <fulmen/trainer/hooks.h>

namespace fulmen {

namespace detail {
struct ModelAccess;
}

/// What all models have, whatever their batches. Derive from `Model`.
class ModelBase : public torch::nn::Module, public Hooks {
 public:
  /// Called by each `fit`, with the parameters on their device.
  virtual Optimizers configure_optimizers(Context& ctx);

  /// Clips the gradients before each step of automatic optimization: by default, as the Trainer's options
  /// say.
  virtual void configure_gradient_clipping(torch::optim::Optimizer& optimizer, Context& ctx);

  /// Puts the model in evaluation mode, before the first hook of a validation, a test or a prediction.
  virtual void on_model_eval(Context& /*ctx*/) { eval(); }
  /// Follows the last one, when each module is back in the mode that it had.
  virtual void on_model_train(Context& /*ctx*/) {}

  /// Records a struct with `FULMEN_FIELDS`, or a map, for checkpoints and loggers. Calls add up.
  template <class Hyperparameters>
  void save_hyperparameters(const Hyperparameters& values) {
    add_hyperparameters(to_value(values));
  }
  /// What `save_hyperparameters` has recorded.
  const Value& hyperparameters() const { return hyperparameters_; }

  /// Set it to false in the constructor to call `ctx.backward` and `ctx.step` yourself, and to step
  /// schedulers.
  bool automatic_optimization = true;
  /// Set it to false to load a `ckpt_path` that fits the model only in part. Weights and optimizer state then
  /// go by name and shape, and warnings name what is skipped.
  bool strict_loading = true;

 protected:
  ModelBase();
  [[noreturn]] void lacks(const char* step) const;

 private:
  friend struct detail::ModelAccess;

  virtual at::Tensor run_training_step(Context& ctx) = 0;
  virtual void run_evaluation_step(Stage stage, Context& ctx) = 0;
  virtual void run_transfer(const detail::AnyBatch& batch, bool evaluating, Context& ctx) = 0;
  void add_hyperparameters(const Value& values);

  /// Owns nothing. LibTorch's `modules()` needs a shared pointer, even for a model on the stack.
  std::shared_ptr<torch::nn::Module> self_;
  Value hyperparameters_ = Value::Dict();
};

/// A `torch::nn::Module` with steps. Override those that you use. It cannot be copied or moved.
template <class TrainBatch = torch::data::Example<>, class EvaluationBatch = TrainBatch>
class Model : public ModelBase {
 public:
  using Batch = TrainBatch;
  using EvalBatch = EvaluationBatch;

  /// Returns the loss, a scalar. An undefined tensor skips the batch.
  virtual at::Tensor training_step(const Batch& /*batch*/, Context& /*ctx*/) { lacks("training_step"); }

  /// These run in evaluation mode, and without gradients unless `gradients_in_evaluation` is set. They report
  /// through `ctx.log` and `ctx.collect`.
  virtual void validation_step(const EvalBatch& /*batch*/, Context& /*ctx*/) { lacks("validation_step"); }
  virtual void test_step(const EvalBatch& /*batch*/, Context& /*ctx*/) { lacks("test_step"); }
  virtual void predict_step(const EvalBatch& /*batch*/, Context& /*ctx*/) { lacks("predict_step"); }

  /// Moves a batch from its loader to the device, before any hook sees it. Override it for a batch that has
  /// tensors which `FULMEN_FIELDS` cannot list, or which are to stay where they are.
  virtual void transfer_batch_to_device(Batch& batch, Context& ctx) { ctx.to_device(batch); }
  /// The same for an evaluation. If there is one type of batch, it calls the function above.
  virtual void transfer_eval_batch_to_device(EvalBatch& batch, Context& ctx) {
    if constexpr (std::same_as<Batch, EvalBatch>) {
      transfer_batch_to_device(batch, ctx);
    } else {
      ctx.to_device(batch);
    }
  }

 private:
  void run_transfer(const detail::AnyBatch& batch, bool evaluating, Context& ctx) final {
    if (evaluating) {
      transfer_eval_batch_to_device(batch.as<EvalBatch>(), ctx);
    } else {
      transfer_batch_to_device(batch.as<Batch>(), ctx);
    }
  }

  at::Tensor run_training_step(Context& ctx) final { return training_step(ctx.batch<Batch>(), ctx); }

  void run_evaluation_step(Stage stage, Context& ctx) final {
    const EvalBatch& batch = ctx.batch<EvalBatch>();
    if (stage == Stage::test) {
      test_step(batch, ctx);
    } else if (stage == Stage::predict) {
      predict_step(batch, ctx);
    } else {
      validation_step(batch, ctx);
    }
  }
};

}  // namespace fulmen
