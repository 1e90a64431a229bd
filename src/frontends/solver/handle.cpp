#include "frontends/solver/handle.h"

#include "base/core/messages.h"
#include "base/core/text.h"
#include "frontends/solver/batch_trials.h"
#include "frontends/solver/call_gate.h"
#include "frontends/solver/own_generators.h"
#include "frontends/solver/predictors.h"
#include "frontends/solver/solver_config.h"
#include "frontends/solver/solver_state.h"
#include "frontends/solver/solver_stream.h"

namespace fulmen::detail {
namespace {

constexpr double no_loss = std::numeric_limits<double>::quiet_NaN();

struct AnyStepper : StepperBase {
  explicit AnyStepper(StepperBase typed) : StepperBase(std::move(typed)) {}
  using StepperBase::begin;
  using StepperBase::forward_any;
  using StepperBase::has_begun;
  using StepperBase::has_ended;
  using StepperBase::hold_evaluation;
  using StepperBase::input_gradient_any;
  using StepperBase::jacobian_any;
  using StepperBase::predict_any;
  using StepperBase::run_inference;
  using StepperBase::step_any;
  using StepperBase::validate_any;
};

/// Ranks may differ in whether they ask for a step's loss, so they always agree on it.
struct MeanLoss final : Callback {
  void on_train_batch_end(Context& ctx) override { latest = ctx.mean_loss().value_or(no_loss); }
  double latest = no_loss;
};

/// What a handle holds until its fit is finished.
struct OpenFit {
  OpenFit(std::unique_ptr<SolverModel> given, const char* config, const fulmen_communicator* communicator,
          OwnGenerators& generators)
      : model(std::move(given)), setup(set_up_solver(*model, config, communicator, generators)) {}

  std::unique_ptr<SolverModel> model;
  SolverSetup setup;
  SolverState& state = setup.trainer.add<SolverState>();
  MeanLoss* loss = setup.trainer.world_size() > 1 ? &setup.trainer.add<MeanLoss>() : nullptr;
  ReplayBuffer<c::Batch>* replay =
      setup.replay.capacity ? &setup.trainer.add<ReplayBuffer<c::Batch>>({.capacity = *setup.replay.capacity})
                            : nullptr;
  AnyStepper stepper{model->start(setup.trainer, setup.run)};
  BatchTrials trials{*model,
                     [this](const AnyBatch& batch) { stepper.predict_any(batch, Prediction::trial); }};
  Predictors predictors;
};

class Handle final : public fulmen_trainer_2 {
 public:
  Handle(std::unique_ptr<SolverModel> model, const char* config, const fulmen_communicator* communicator) {
    const CollectiveCall collective(communicator != nullptr && communicator->size > 1);
    const auto own = generators_.use();
    fit_ = std::make_unique<OpenFit>(std::move(model), config, communicator, generators_);
    generators_.adopt(fit_->stepper.context().accelerator());
  }

  bool has_ended() const override { return has_ended_; }

  // Training

  void step(Arrays inputs, Arrays targets, double* loss) override {
    collectively([&] {
      expect_training();
      const c::Batch given = read_batch(inputs, targets, stream_.device());
      if (fit_->replay != nullptr && !has_one_length(given))
        throw Error("replay keeps rows, so the first dimension of each array must count the same samples");
      begin_with(given, {});
      const c::Batch batch = fit_->replay != nullptr ? replayed(fit_->trials.checked(given))
                                                     : fit_->trials.tried(fit_->trials.checked(given));
      at::Tensor own_loss;
      with_training_batch(batch, !inputs.empty(), [&](const AnyBatch& any) {
        go_on([&] { own_loss = fit_->stepper.step_any(any); });
      });
      if (loss == nullptr) return;
      *loss = fit_->loss != nullptr ? fit_->loss->latest
                                    : (own_loss.defined() ? own_loss.item<double>() : no_loss);
      if (!std::isnan(*loss)) *loss = fit_->model->in_users_units(*loss, fit_->stepper.callback_metrics());
    });
  }

  void forward(Arrays inputs, Arrays outputs) override {
    collectively([&] {
      expect_training();
      if (fit_->replay != nullptr)
        throw Error(
            "the config has replay, and a gradient holds only for its own batch; leave that section out");
      if (!inputs.empty() && outputs.empty()) throw Error("there is no array for the output");
      const c::Batch batch = read_batch(inputs, {}, stream_.device());
      if (!all_moderate(batch))
        throw Error(
            "an input has a NaN, an infinity or a huge value, which would spoil the weights; leave those "
            "samples out");
      begin_with(batch, outputs);
      if (!is_empty(batch)) {
        fit_->trials.try_prediction(batch, [&](const AnyBatch& copy) {
          write(fit_->stepper.predict_any(copy, Prediction::trial), outputs);
        });
      }
      Outputs results;
      with_training_batch(batch, !inputs.empty(), [&](const AnyBatch& any) {
        go_on([&] { results = fit_->stepper.forward_any(any); });
      });
      if (!is_empty(batch)) write(results, outputs);
    });
  }

  void backward(Arrays output_gradients) override {
    collectively(
        [&] { go_on([&] { fit_->stepper.backward(read_gradients(output_gradients, stream_.device())); }); });
  }

  void validate(Arrays inputs, Arrays targets, double* loss) override {
    collectively([&] {
      if (!fit_->model->can_validate()) throw Error("the model has no validation_step; override it");
      const c::Batch batch = read_batch(inputs, targets, stream_.device());
      Metrics metrics;
      if (fit_->stepper.has_begun()) {
        fit_->trials.with_model_batch(fit_->trials.tried(batch), [&](const AnyBatch& given) {
          const auto once = [given](StreamPosition& at) {
            return at.batch_idx == 0 ? std::optional(given) : std::nullopt;
          };
          go_on([&] { metrics = fit_->stepper.validate_any({stream_source(once, {}, false)}).metrics; });
        });
      }
      if (loss != nullptr) *loss = metrics.contains("val_loss") ? metrics.at("val_loss") : no_loss;
    });
  }

  // Predicting

  void predict(Arrays inputs, Arrays outputs) override {
    while (!predict_beside_others(inputs, outputs)) {
      bool is_done = true;
      in_turn([&] {
        const c::Batch batch = read_batch(inputs, {}, stream_.device());
        if (has_nothing_to_do(batch, outputs)) return;
        is_done = !fit_->predictors.prepare(signature_of(batch), [&] {
          fit_->stepper.hold_evaluation();
          Predictor made;
          fit_->stepper.run_inference([&] { made = fit_->model->predictor(batch, fit_->stepper.context()); });
          return made;
        });
        if (!is_done) return;
        fit_->trials.with_predicted_batch(
            batch, [&](const AnyBatch& given) { write(fit_->stepper.predict_any(given), outputs); });
      });
      if (is_done) return;
    }
  }

  void input_gradient(Arrays inputs, Arrays output_gradients, Arrays input_gradients) override {
    differentiate(inputs, input_gradients, "the input's gradient", [&](const AnyBatch& batch) {
      return fit_->stepper.input_gradient_any(batch, read_gradients(output_gradients, stream_.device()));
    });
  }

  void jacobian(Arrays inputs, size_t output, Arrays jacobians) override {
    differentiate(inputs, jacobians, "the Jacobian", [&](const AnyBatch& batch) {
      return fit_->stepper.jacobian_any(batch, output_name(output));
    });
  }

  // The rest

  void register_state(const char* name, const fulmen_array& block) override {
    const auto call = gate_.enter_alone();
    const auto ordered = stream_.order();
    fit().state.add(name, SolverArray(block, "the block", 0, stream_.device()));
  }

  void set_stream(void* stream) override {
    const auto call = gate_.enter_alone();
    stream_.set(fit().stepper.context().device(), stream);
  }

  void log(const char* name, double value) override {
    const auto call = gate_.take_turn();
    fit().stepper.log(name, value);
  }

  double metric(const char* name) const override {
    const auto call = gate_.share();
    return (fit_ ? fit_->stepper.callback_metrics() : result_.metrics).at(name);
  }
  std::int64_t global_step() const override {
    const auto call = gate_.share();
    return fit_ ? fit_->stepper.global_step() : result_.global_step;
  }
  bool should_stop() const override {
    const auto call = gate_.take_turn();
    return has_ended() || fit_->stepper.should_stop();
  }

  void save(const char* path) override {
    collectively([&] {
      AnyStepper& stepper = begun_fit().stepper;
      try {
        stepper.save_checkpoint(path != nullptr ? path
                                                : stepper.context().log_dir() / "checkpoints/saved.ckpt");
      } catch (const JobError&) {
        note_failure();
        throw;
      }
    });
  }

  void finish() override {
    collectively([&] {
      if (fit_->stepper.has_begun()) end_on_failure([&] { result_ = fit_->stepper.finish(); });
      fit_.reset();
      end("the fit is finished; create another");
    });
  }

 private:
  OpenFit& fit() const {
    if (has_ended()) throw Error(ending_);
    return *fit_;
  }

  OpenFit& begun_fit() const {
    if (fit().stepper.has_begun()) return *fit_;
    throw Error(
        "model.mlp and model.standardize take their sizes and scales from the first step, and there has been "
        "none; take one first");
  }

  void expect_training() const {
    if (fit_->setup.predict_only) throw Error("the config has predict_only; leave that out to train");
  }

  void end(std::string reason) {
    ending_ = std::move(reason);
    has_ended_ = true;
  }
  void note_failure() { end("the fit has failed earlier: " + describe(std::current_exception())); }

  /// Runs a call that all ranks make.
  void collectively(c10::function_ref<void()> work) {
    const auto call = gate_.enter_alone();
    const CollectiveCall collective(fit().setup.trainer.world_size() > 1);
    const auto own = generators_.use();
    const auto ordered = stream_.order();
    fit_->predictors.clear();
    work();
  }

  /// Runs a prediction that cannot run beside others.
  void in_turn(c10::function_ref<void()> work) {
    const auto call = gate_.take_turn();
    begun_fit();
    const auto own = generators_.use();
    const auto ordered = stream_.order();
    work();
  }

  void end_on_failure(c10::function_ref<void()> work) {
    try {
      work();
    } catch (...) {
      if (fit_->stepper.has_ended()) note_failure();
      throw;
    }
  }

  /// Runs work that moves the fit on.
  void go_on(c10::function_ref<void()> work) {
    fit_->state.close();
    end_on_failure(work);
  }

  /// Begins the fit, if its model has waited for a first batch.
  void begin_with(const c::Batch& batch, Arrays outputs) {
    if (fit_->stepper.has_begun()) return;
    const c::Batch on_host = changed(batch, [](const at::Tensor& tensor) { return tensor.cpu(); });
    if (!all_moderate(changed(on_host, [](const at::Tensor& tensor) { return tensor.nan_to_num(); })))
      throw Error(
          "an input or a target has an infinity or a huge value, which would spoil the scales; leave those "
          "samples out");
    std::vector<at::Tensor> wanted;
    for (const fulmen_array& output : outputs)
      wanted.push_back(SolverArray(output, "the output", wanted.size(), stream_.device()).view());
    end_on_failure([&] {
      fit_->stepper.begin([&](Context& ctx) {
        fit_->model->show_data(is_empty(batch) ? std::nullopt : std::optional(on_host), wanted, ctx);
      });
    });
  }

  /// A rank without samples gets a stand-in, if it has seen the arrays' shapes.
  void with_training_batch(const c::Batch& batch, bool shows_shapes,
                           const std::function<void(const AnyBatch&)>& use) {
    if (shows_shapes && (stand_in_.inputs.empty() || (is_empty(batch) && has_one_length(batch))))
      stand_in_ = stand_in_for(batch);
    if (!is_empty(batch) || stand_in_.inputs.empty()) {
      fit_->trials.with_model_batch(batch, use);
      return;
    }
    AnyBatch stand_in = fit_->model->batch_of(copy_of(stand_in_));
    stand_in.samples = 0;
    use(stand_in);
  }

  c::Batch replayed(c::Batch fresh) {
    const std::int64_t size = fit_->setup.replay.batch_size.value();
    if (!is_empty(fresh)) {
      fit_->trials.tried(changed(fresh, [&](const at::Tensor& rows) {
        std::vector<std::int64_t> shape = rows.sizes().vec();
        shape.front() = size;
        return rows.narrow(0, 0, 1).expand(shape);
      }));
      fit_->replay->add(fresh);
    }
    return fit_->replay->size() > 0 ? fit_->replay->sample(size) : std::move(fresh);
  }

  /// Returns false if this thread has no predictor for such arrays.
  bool predict_beside_others(Arrays inputs, Arrays outputs) {
    const auto call = gate_.share();
    Predictors::OfThread* const own = fit().predictors.of_this_thread();
    if (own == nullptr) return false;
    const c::Batch batch = read_batch(inputs, {}, stream_.device());
    const auto known = own->find(signature_of(batch));
    if (known == own->end() || !known->second) return false;
    fit_->stepper.run_inference(
        [&] { write_results(known->second(batch), outputs, "the output", stream_.device()); });
    return true;
  }

  void write(const Outputs& results, Arrays outputs) const {
    write_results(in_order(results, outputs.size()), outputs, "the output", stream_.device());
  }

  bool has_nothing_to_do(const c::Batch& batch, Arrays results) const {
    if (!is_empty(batch)) return false;
    if (results.empty() ||
        SolverArray(results.front(), "the output", 0, stream_.device()).view().numel() == 0)
      return true;
    throw Error("the input has no samples, and the array for the output has some; give both as many");
  }

  /// `derive` gives a derivative for each input, where it has one. An array without elements asks for none.
  void differentiate(Arrays inputs, Arrays results, const char* role,
                     c10::function_ref<std::vector<at::Tensor>(const AnyBatch&)> derive) {
    in_turn([&] {
      const c::Batch batch = read_batch(inputs, {}, stream_.device());
      if (has_nothing_to_do(batch, results)) return;
      std::vector<at::Tensor> derivatives = derive(fit_->model->batch_of(batch));
      for (std::size_t i = 0; i < std::min(results.size(), derivatives.size()); ++i) {
        const SolverArray array(results[i], role, i, stream_.device());
        if (array.view().numel() == 0) derivatives[i] = array.view();
        if (derivatives[i].defined()) continue;
        throw Error("the model has nothing for ", array.name(), ": that input is ",
                    tensor_text(batch.inputs[i]),
                    ", and holds integers, is detached or unused, or has no row for each sample; give an "
                    "array without "
                    "elements in its place");
      }
      write_results(derivatives, results, role, stream_.device());
    });
  }

  mutable CallGate gate_;
  OwnGenerators generators_;
  SolverStream stream_;
  std::unique_ptr<OpenFit> fit_;
  FitResult result_;
  std::atomic<bool> has_ended_ = false;
  /// Why the fit cannot go on, once that is so.
  std::string ending_;
  /// What a rank without samples runs, if the others need it in their batch norms.
  c::Batch stand_in_;
};

}  // namespace

fulmen_trainer* create_handle(std::unique_ptr<SolverModel> model, const char* config,
                              const fulmen_communicator* communicator) {
  return new Handle(std::move(model), config, communicator);
}

}  // namespace fulmen::detail
