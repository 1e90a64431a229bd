#pragma once

#include <fulmen/c/model.h>

#include "compute/exported/program_module.h"
#include "frontends/recipe/model/model_options.h"
#include "frontends/recipe/model/optimizer_config.h"
#include "frontends/recipe/model/output_roles.h"
#include "frontends/recipe/model/rollout.h"

namespace fulmen::detail {

/// The model that a config describes, and its loss. Its state has exactly the Python model's names.
class FileModel : public Model<c::Batch>, public BufferRules, public LazyModel {
 public:
  using Options = ModelOptions;

  /// What it is made for. A solver's fit has no epochs, and an evaluation may leave settings out.
  enum class Use : std::uint8_t { evaluation, fit, solver };

  FileModel(Options options, const OptimizerConfig& optimization, Use use);

  const Options& options() const { return options_; }
  /// What its `forward` takes.
  std::vector<ExportedModule::Input> inputs() const;
  /// For a model that takes windows of `length` tokens and their labels, and returns its loss. Ask before a
  /// Trainer has lowered its precision.
  bool shifts_labels(std::int64_t batch_size, std::int64_t length);
  /// How many classes it has logits for, if it shows that on this batch. Ask as early.
  std::optional<std::int64_t> count_of_logits(const Batch& batch);

  /// The schema of the data that `model.weights` was trained on, which that file has under `key`.
  Value schema_of_weights(const std::string& key) const;
  bool awaits_data() const override;
  /// Takes its sizes and its scales from the training data.
  void fit_to(const Loader<Batch>& training, std::int64_t classes, bool has_prepared_inputs);
  /// Collective. The same from the first batches of a solver's ranks, of which some may have none. A batch
  /// without targets comes with the `outputs` that are wanted of it.
  void fit_to_first(const std::optional<Batch>& own, const std::vector<at::Tensor>& outputs,
                    Collectives& ranks);
  /// From now on, its batches are those of a `Rollout`.
  void take_windows(Rollout rollout);
  void name_classes(std::vector<std::string> names) { classes_ = std::move(names); }

  /// Whether it computes all but its scalars, such as a loss, from its first `count` inputs.
  bool needs_only(std::size_t count) const;
  /// Whether those also settle the shapes of the others.
  bool predicts_from(std::size_t count) const;
  /// `SolverModel::predictor`. The model is in evaluation mode.
  Predictor predictor(const Batch& example, Context& ctx);

  /// The model in evaluation mode, with its present weights. One that returns its loss loses that and its
  /// targets, if it gives more; its first `data_inputs` are no targets.
  Archive evaluation_program(std::size_t data_inputs);
  Standardization scales() const { return schema_.scales.value_or(Standardization()); }
  /// Whether its file has the preprocessing in its graph.
  bool file_preprocesses() const { return schema_.file_preprocesses; }
  /// That of its file.
  Value description() const { return net_ ? net_->description() : Value(); }

  Value run_identity() const override;
  Value save_schema() const override { return to_value(schema_); }
  void load_schema(const Value& schema) override;
  std::optional<Monitor> score_monitor() const override { return minimize("val_loss"); }
  void train(bool on = true) override;
  using Model::to;
  void to(torch::Device device, bool non_blocking = false) override;
  void setup(Context& ctx) override;
  void on_load_checkpoint(Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
  void transfer_batch_to_device(Batch& batch, Context& ctx) override;
  at::Tensor training_step(const Batch& batch, Context& ctx) override { return step("train", batch, ctx); }
  void validation_step(const Batch& batch, Context& ctx) override { step("val", batch, ctx); }
  void test_step(const Batch& batch, Context& ctx) override { step("test", batch, ctx); }
  void predict_step(const Batch& batch, Context& ctx) override;
  void on_validation_epoch_end(Context& ctx) override;
  void on_test_epoch_end(Context& ctx) override;

 protected:
  /// The loss, for a caller that only wants to know whether the batch fits the model. `ctx` is null outside a
  /// Trainer's call.
  at::Tensor trial_loss(const Batch& batch, Context* ctx);

 private:
  /// What it has found out about the outputs of one mode.
  struct Mode {
    OwnLoss own_loss;
    OutputRoles roles = {};
  };

  void adopt(std::shared_ptr<ExportedModule> net);
  Mlp::Shape mlp_for(const Batch& batch, std::vector<std::int64_t> output) const;
  /// Adds the tensors that `model.standardize` is for.
  void measure(const Batch& batch, StandardizationMeter& meter, bool has_prepared_inputs = false) const;
  void take_scales(Standardization scales);
  /// Takes on what the fit of `model.weights` has settled.
  void inherit_schema();
  /// Throws if the data would be preprocessed twice, or not at all.
  void expect_same_preprocessing(const ModelSchema& saved) const;
  /// What the weights are of no use without.
  void take_schema(const ModelSchema& saved);
  /// As hyperparameters.
  void record_options();
  /// The options of the optimizer and the scheduler.
  Value optimization_options() const;
  /// Throws if there is none.
  Loss chosen_loss() const;
  void expect_no_pitfalls(bool trains);
  /// Throws unless its file takes the batch. Returns whether the loss, if there is one, is NaN. It leaves no
  /// trace.
  bool try_out(const Batch& batch);
  Mode& mode() { return modes_.at(net_->is_training() ? 1 : 0); }
  /// With the inputs as `forward` takes them. The functions below want such a batch, with its targets on the
  /// CPU.
  Batch prepared(const Batch& batch) const { return prepared(batch, inputs()); }
  Batch prepared(const Batch& batch, const std::vector<ExportedModule::Input>& wanted) const;
  ProgramRunner::Results results_for(const Batch& batch);
  /// Zeros for the targets of a model that returns its loss, if a prediction comes without them.
  std::vector<at::Tensor> stand_ins_after(std::vector<at::Tensor> given) const;
  /// In the user's units.
  std::vector<at::Tensor> predictions_in(ProgramRunner::Results results, std::int64_t samples,
                                         Mode& known) const;
  /// Each target goes with the output in its place, and the losses add up.
  Score compared(const std::vector<at::Tensor>& outputs, const std::vector<at::Tensor>& targets,
                 const Context* ctx) const;
  /// Throws if ranks or accumulated batches would not equal one batch.
  void expect_one_length(const std::vector<at::Tensor>& targets, const Context& ctx) const;
  /// Also gives the `results`. `is_split` says that the gradient will be averaged with others.
  Score score_of(const Batch& batch, ProgramRunner::Results& results, Context* ctx, bool is_split = false);
  at::Tensor step(const std::string& stage, const Batch& batch, Context& ctx);

  Options options_;
  const OptimizerConfig& optimization_;
  Use use_;
  ModelSchema schema_;
  /// Those in `model.weights`, by their owners.
  Value schemas_of_weights_;
  /// The inputs' scales in there, if the targets' are to be measured anew.
  std::vector<Scale> inherited_scales_;
  bool has_checkpoint_ = false;
  std::vector<std::string> classes_;
  std::optional<Rollout> rollout_;
  /// It is null until an `Mlp` has its sizes.
  std::shared_ptr<ExportedModule> net_;
  /// The same, if it is from a .pt2 file.
  ProgramModule* program_ = nullptr;
  at::Tensor leader_;
  /// For evaluation and for training.
  std::vector<Mode> modes_;
  /// Whether a checkpoint has said so. Such a run goes on with what its file has lost.
  bool has_older_defaults_ = false;
  bool has_told_of_pitfall_ = false;
};

}  // namespace fulmen::detail
