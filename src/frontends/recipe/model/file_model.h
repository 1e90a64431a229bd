#pragma once

#include <fulmen/c/model.h>

#include "compute/exported/program_module.h"
#include "frontends/recipe/model/optimizer_config.h"
#include "frontends/recipe/model/own_loss.h"

namespace fulmen::detail {

/// The `model` section: a model from a file, and its loss. Its state has exactly the Python model's names.
class FileModel : public Model<c::Batch>, public BufferRules {
 public:
  struct Options {
    /// The dimension of the logits that has the classes, where the shapes do not tell.
    std::optional<std::int64_t> class_dim;
    bool derive_evaluation = false;
    std::filesystem::path evaluation_file;
    std::filesystem::path file;
    std::optional<Loss> loss;
    /// These two are for `Loss::output`, where the model does not show them.
    std::string loss_output;
    std::optional<LossWeight> loss_weight;
    std::vector<std::string> recompute;
    /// The same for a model of tokens.
    std::optional<bool> shifts_labels;
    /// Whether it trains in evaluation mode: without dropout, and with fixed statistics.
    bool stay_in_eval = false;
    bool strict_loading = true;
    /// A TorchScript file holds code, so it is loaded only with this.
    bool torchscript = false;
    FULMEN_FIELDS(class_dim, derive_evaluation, evaluation_file, file, loss, loss_output, loss_weight,
                  recompute, shifts_labels, stay_in_eval, strict_loading, torchscript)
  };

  FileModel(const Options& options, const OptimizerConfig& optimization);

  std::vector<std::string> input_names() const;
  /// For a model that takes windows of `length` tokens and their labels, and returns its loss. Ask before a
  /// Trainer has lowered its precision.
  bool shifts_labels(std::int64_t batch_size, std::int64_t length);

  Value run_identity() const override;
  std::optional<Monitor> score_monitor() const override { return minimize("val_loss"); }
  void train(bool on = true) override;
  void setup(Context& ctx) override;
  void on_load_checkpoint(Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
  void transfer_batch_to_device(Batch& batch, Context& ctx) override;
  at::Tensor training_step(const Batch& batch, Context& ctx) override { return step("train", batch, ctx); }
  void validation_step(const Batch& batch, Context& ctx) override { step("val", batch, ctx); }
  void test_step(const Batch& batch, Context& ctx) override { step("test", batch, ctx); }
  void predict_step(const Batch& batch, Context& ctx) override;

 protected:
  /// The loss, for a caller that only wants to know whether the batch fits the model.
  at::Tensor trial_loss(const Batch& batch);

 private:
  /// Each target goes with the output in its place, and the losses add up. `split` is as for `OwnLoss`.
  Score score_of(const Batch& batch, Context* split = nullptr);
  ProgramRunner::Results results_for(const Batch& batch);
  /// The options of the optimizer and the scheduler.
  Value optimization_options() const;
  void expect_no_pitfalls(bool trains);
  OwnLoss& own_loss() { return own_losses_.at(net_->is_training() ? 1 : 0); }
  at::Tensor step(const std::string& stage, const Batch& batch, Context& ctx);

  Options options_;
  std::shared_ptr<ExportedModule> net_;
  /// The same, unless the file is TorchScript.
  ProgramModule* program_;
  at::Tensor leader_;
  const OptimizerConfig& optimization_;
  /// For evaluation and for training.
  std::vector<OwnLoss> own_losses_;
  /// Whether a checkpoint has said so. Such a run goes on with what its file has lost.
  bool has_older_defaults_ = false;
  bool has_told_of_pitfall_ = false;
};

}  // namespace fulmen::detail
