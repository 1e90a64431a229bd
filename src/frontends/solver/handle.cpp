#include "frontends/solver/handle.h"

#include <set>

#include "base/core/messages.h"
#include "frontends/solver/own_generators.h"
#include "frontends/solver/solver_batches.h"
#include "frontends/solver/solver_config.h"
#include "frontends/solver/solver_state.h"

namespace fulmen::detail {
namespace {

constexpr double no_loss = std::numeric_limits<double>::quiet_NaN();

struct AnyStepper : StepperBase {
  explicit AnyStepper(StepperBase typed) : StepperBase(std::move(typed)) {}
  using StepperBase::predict_any;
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
};

class Handle final : public fulmen_trainer {
 public:
  Handle(std::unique_ptr<SolverModel> model, const char* config, const fulmen_communicator* communicator) {
    const auto own = generators_.use();
    fit_ = std::make_unique<OpenFit>(std::move(model), config, communicator, generators_);
    generators_.adopt(fit_->stepper.context().accelerator());
  }

  bool has_ended() const override { return !ending_.empty(); }

  void register_state(const char* name, const fulmen_array& block) override { fit().state.add(name, block); }

  void step(Arrays inputs, Arrays targets, double* loss) override {
    if (fit().setup.predict_only) throw Error("the config has predict_only; leave that out to train");
    const auto own = generators_.use();
    const c::Batch batch = fit().replay != nullptr ? replayed(checked(read_batch(inputs, targets)))
                                                   : tried(checked(read_batch(inputs, targets)));
    at::Tensor own_loss;
    const auto take_step = [&](const AnyBatch& given) {
      go_on([&] { own_loss = fit_->stepper.step_any(given); });
    };
    if (!inputs.empty() && (samples_in(batch) == 0 || stand_in_.inputs.empty()))
      stand_in_ = zeros_like_rows_of(batch);
    if (samples_in(batch) > 0 || stand_in_.inputs.empty()) {
      with_model_batch(batch, take_step);
    } else {
      AnyBatch stand_in = fit_->model->batch_of(copy_of(stand_in_));
      stand_in.samples = 0;
      take_step(stand_in);
    }
    if (loss == nullptr) return;
    *loss =
        fit_->loss != nullptr ? fit_->loss->latest : (own_loss.defined() ? own_loss.item<double>() : no_loss);
  }

  void validate(Arrays inputs, Arrays targets, double* loss) override {
    const auto own = generators_.use();
    if (!fit().model->can_validate()) throw Error("the model has no validation_step; override it");
    Metrics metrics;
    with_model_batch(tried(read_batch(inputs, targets)), [&](const AnyBatch& given) {
      const auto once = [given](StreamPosition& at) {
        return at.batch_idx == 0 ? std::optional(given) : std::nullopt;
      };
      go_on([&] { metrics = fit_->stepper.validate_any({stream_source(once, {}, false)}).metrics; });
    });
    if (loss != nullptr) *loss = metrics.contains("val_loss") ? metrics.at("val_loss") : no_loss;
  }

  void predict(Arrays inputs, Arrays outputs) override {
    const auto own = generators_.use();
    AnyStepper& stepper = fit().stepper;
    const c::Batch batch = read_batch(inputs, {});
    if (samples_in(batch) == 0) {
      if (outputs.empty() || SolverArray(outputs.front(), "the output", 0).view().numel() == 0) return;
      throw Error("the input has no samples, and the array for the output has some; give both as many");
    }
    const auto run = [&](const AnyBatch& given) { write_outputs(stepper.predict_any(given), outputs); };
    if (!try_first(predicted_, batch, run)) with_model_batch(batch, run);
  }

  void log(const char* name, double value) override { fit().stepper.log(name, value); }

  double metric(const char* name) const override {
    return (fit_ ? fit_->stepper.callback_metrics() : result_.metrics).at(name);
  }
  std::int64_t global_step() const override {
    return fit_ ? fit_->stepper.global_step() : result_.global_step;
  }
  bool should_stop() const override { return has_ended() || fit_->stepper.should_stop(); }

  void save(const char* path) override {
    const auto own = generators_.use();
    AnyStepper& stepper = fit().stepper;
    try {
      stepper.save_checkpoint(path != nullptr ? path
                                              : stepper.context().log_dir() / "checkpoints/saved.ckpt");
    } catch (const JobError&) {
      note_failure();
      throw;
    }
  }

  void finish() override {
    const auto own = generators_.use();
    fit();
    end_on_failure([&] { result_ = fit_->stepper.finish(); });
    fit_.reset();
    ending_ = "the fit is finished; create another";
  }

 private:
  using Signatures = std::set<Signature>;

  OpenFit& fit() const {
    if (has_ended()) throw Error(ending_);
    return *fit_;
  }

  void note_failure() { ending_ = "the fit has failed earlier: " + describe(std::current_exception()); }

  template <class Work>
  void end_on_failure(const Work& work) {
    try {
      work();
    } catch (const StepRefused&) {
      throw;
    } catch (...) {
      note_failure();
      throw;
    }
  }

  /// Runs work that moves the fit on.
  template <class Work>
  void go_on(const Work& work) {
    fit_->state.close();
    end_on_failure(work);
  }

  /// Gives `use` the solver's own memory, unless the model is known to write to its batch.
  template <class Use>
  void with_model_batch(const c::Batch& batch, const Use& use) {
    const std::int64_t version = version_of(batch);
    use(fit_->model->batch_of(writes_to_batch_ ? copy_of(batch) : batch));
    if (version_of(batch) == version) return;
    writes_to_batch_ = true;
    report(MessageLevel::warning,
           "the model has written to its batch, which may be the solver's own memory; from now on it gets a "
           "copy, but do not change an input in place");
  }

  /// Gives `use` a copy, if it has yet to succeed with such a batch. Returns whether it did that.
  template <class Use>
  bool try_first(Signatures& known, const c::Batch& batch, const Use& use) {
    Signature signature = signature_of(batch);
    if (known.contains(signature)) return false;
    const c::Batch copy = copy_of(batch);
    const std::int64_t version = version_of(copy);
    use(fit_->model->batch_of(copy));
    writes_to_batch_ = writes_to_batch_ || version_of(copy) != version;
    if (known.size() >= 4096) known.clear();
    known.insert(std::move(signature));
    return true;
  }

  /// A batch that does not fit the model is refused here, before it could end the fit.
  c::Batch tried(c::Batch batch) {
    if (samples_in(batch) == 0) return batch;
    try_first(scored_, batch, [&](const AnyBatch& copy) { try_loss(copy); });
    return batch;
  }

  /// The same for values that are not finite, or huge. A model may mask those, so its loss decides.
  c::Batch checked(c::Batch batch) {
    if (!all_moderate(batch)) try_loss(fit_->model->batch_of(copy_of(batch)));
    return batch;
  }

  void try_loss(const AnyBatch& batch) {
    fit_->model->try_loss([&] { fit_->stepper.predict_any(batch, Prediction::trial); });
  }

  c::Batch replayed(c::Batch fresh) {
    const std::int64_t size = fit_->setup.replay.batch_size.value();
    if (samples_in(fresh) > 0) {
      tried(changed(fresh, [&](const at::Tensor& rows) {
        std::vector<std::int64_t> shape = rows.sizes().vec();
        shape.front() = size;
        return rows.narrow(0, 0, 1).expand(shape);
      }));
      fit_->replay->add(fresh);
    }
    return fit_->replay->size() > 0 ? fit_->replay->sample(size) : std::move(fresh);
  }

  /// Two rows, as batch norm refuses one.
  static c::Batch zeros_like_rows_of(const c::Batch& batch) {
    return changed(batch, [](const at::Tensor& rows) {
      std::vector<std::int64_t> shape = rows.sizes().vec();
      shape.front() = 2;
      return rows.new_zeros(shape);
    });
  }

  static c::Batch copy_of(const c::Batch& batch) {
    return changed(batch, [](const at::Tensor& tensor) { return tensor.clone(); });
  }

  OwnGenerators generators_;
  std::unique_ptr<OpenFit> fit_;
  FitResult result_;
  /// Why the fit cannot go on, once that is so.
  std::string ending_;
  /// What a rank without samples runs, if the others need it in their batch norms.
  c::Batch stand_in_;
  Signatures scored_;
  Signatures predicted_;
  bool writes_to_batch_ = false;
};

}  // namespace

fulmen_trainer* create_handle(std::unique_ptr<SolverModel> model, const char* config,
                              const fulmen_communicator* communicator) {
  return new Handle(std::move(model), config, communicator);
}

}  // namespace fulmen::detail
