#pragma once

#include <functional>
#include <memory>
#include <vector>

#include <fulmen/c/fulmen.h>
#include <fulmen/cli/binding.h>
#include <fulmen/fulmen.h>

// Puts a model that is written in C++ behind the handle of the C API. Link with fulmen::cli and fulmen::c.

/// The handle is made, and run, by the copy of Fulmen that the model's own code calls.
struct fulmen_model {
  fulmen_trainer* (*create)(const char* config, const fulmen_communicator* communicator);
};

namespace fulmen::c {

/// The arrays of a call. They may be the solver's own memory: clone one to write to it, or to keep it.
struct Batch {
  std::vector<at::Tensor> inputs;
  /// Empty in a prediction.
  std::vector<at::Tensor> targets;
  FULMEN_FIELDS(inputs, targets)
};

}  // namespace fulmen::c

namespace fulmen::detail {

/// Gives a model's outputs for its inputs.
using Predictor = std::function<std::vector<at::Tensor>(const c::Batch&)>;

/// The model behind a handle, with its type erased.
class SolverModel {
 public:
  virtual ~SolverModel() = default;
  /// Its parts of the config.
  virtual std::vector<Binding> sections() = 0;
  virtual void build() = 0;
  /// These call the Trainer's `predict`, with a loader that it does not read, and its `stepper`.
  virtual void load_weights(Trainer& trainer, const RunOptions& options) = 0;
  virtual StepperBase start(Trainer& trainer, const RunOptions& options) = 0;
  virtual bool can_validate() const { return true; }
  virtual AnyBatch batch_of(c::Batch arrays) const = 0;
  /// If the model can, has `predict` compute the loss, which shows whether a batch would end the fit.
  virtual void try_loss(const std::function<void()>& /*predict*/) {}

  /// For one thread, and for batches of the example's types and shapes, until the model changes. It does what
  /// `predict_step` does, while other threads run theirs. It is empty if the model cannot promise that.
  virtual Predictor predictor(const c::Batch& /*example*/, Context& /*ctx*/) { return {}; }
  /// Collective. Shows a `LazyModel` this rank's first batch, and the arrays for its `outputs`.
  virtual void show_data(const std::optional<c::Batch>& /*first*/, const std::vector<at::Tensor>& /*outputs*/,
                         Context& /*ctx*/) {}
  /// The `loss` that a step has trained on, as a validation would give it. `logged` are that step's metrics.
  virtual double in_users_units(double loss, const Metrics& /*logged*/) const { return loss; }
  /// Whether it has weights that are worth using without a checkpoint.
  virtual bool has_own_weights() const { return false; }
};

fulmen_trainer* create_handle(std::unique_ptr<SolverModel> model, const char* config,
                              const fulmen_communicator* communicator);
torch::data::Example<> example_of(const c::Batch& arrays);

template <class AnyModel>
struct OptionsOf {
  struct Type {};
};

template <class AnyModel>
  requires HasFields<typename AnyModel::Options>
struct OptionsOf<AnyModel> {
  using Type = AnyModel::Options;
};

template <class AnyModel>
class OwnSolverModel final : public SolverModel {
  using Batch = AnyModel::Batch;
  using Options = OptionsOf<AnyModel>::Type;
  static_assert(std::same_as<Batch, typename AnyModel::EvalBatch> &&
                    (std::same_as<Batch, c::Batch> || std::same_as<Batch, torch::data::Example<>>),
                "Derive the model from fulmen::Model<> or fulmen::Model<fulmen::c::Batch>");

 public:
  std::vector<Binding> sections() override {
    if constexpr (HasFields<Options>) {
      return {bind_option("model", options_)};
    } else {
      return {};
    }
  }

  void build() override {
    if constexpr (HasFields<Options>) {
      model_ = std::make_unique<AnyModel>(options_);
    } else {
      model_ = std::make_unique<AnyModel>();
    }
  }

  void load_weights(Trainer& trainer, const RunOptions& options) override {
    trainer.predict(*model_, stream_loader([] { return Batch(); }), options);
  }
  StepperBase start(Trainer& trainer, const RunOptions& options) override {
    return trainer.stepper(*model_, options);
  }

  bool can_validate() const override {
    return !requires {
      requires std::same_as<decltype(&AnyModel::validation_step), decltype(&Model<Batch>::validation_step)>;
    };
  }

  AnyBatch batch_of(c::Batch arrays) const override {
    if constexpr (std::same_as<Batch, c::Batch>) {
      return AnyBatch::of(std::move(arrays));
    } else {
      return AnyBatch::of(example_of(arrays));
    }
  }

 private:
  Options options_{};
  std::unique_ptr<AnyModel> model_;
};

}  // namespace fulmen::detail

namespace fulmen::c {

/// What `fulmen_create` takes to train an `AnyModel`. That derives from `Model<c::Batch>`, or from `Model<>`
/// for one input and one target. If it has an `Options` struct with `FULMEN_FIELDS`, its constructor gets the
/// config's `model` section. Its `predict_step` collects "output", "output_1" and so on.
///
///     extern "C" const fulmen_model* my_model() { return fulmen::c::model<MyModel>(); }
template <class AnyModel>
const fulmen_model* model() {
  static constexpr fulmen_model kind{[](const char* config, const fulmen_communicator* communicator) {
    return detail::create_handle(std::make_unique<detail::OwnSolverModel<AnyModel>>(), config, communicator);
  }};
  return &kind;
}

}  // namespace fulmen::c
