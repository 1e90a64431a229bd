#pragma once

#include <fulmen/c/model.h>

#include "frontends/recipe/model/losses.h"
#include "frontends/recipe/model/optimizer_config.h"

namespace fulmen::detail {

/// The `model` section: a model from a file, and its loss. Its state has exactly the Python model's names.
class FileModel : public Model<c::Batch> {
 public:
  struct Options {
    /// The dimension of the logits that has the classes, where the shapes do not tell.
    std::optional<std::int64_t> class_dim;
    std::filesystem::path evaluation_file;
    std::filesystem::path file;
    std::optional<Loss> loss;
    std::vector<std::string> recompute;
    /// Whether it trains in evaluation mode: without dropout, and with fixed statistics.
    bool stay_in_eval = false;
    bool strict_loading = true;
    /// A TorchScript file holds code, so it is loaded only with this.
    bool torchscript = false;
    FULMEN_FIELDS(class_dim, evaluation_file, file, loss, recompute, stay_in_eval, strict_loading,
                  torchscript)
  };

  FileModel(const Options& options, const OptimizerConfig& optimization);

  std::vector<std::string> input_names() const;

  void train(bool on = true) override;
  void setup(Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
  at::Tensor training_step(const Batch& batch, Context& ctx) override { return step("train", batch, ctx); }
  void validation_step(const Batch& batch, Context& ctx) override { step("val", batch, ctx); }
  void test_step(const Batch& batch, Context& ctx) override { step("test", batch, ctx); }
  void predict_step(const Batch& batch, Context& ctx) override;

 protected:
  /// Each target goes with the output in its place, and the losses add up.
  Score score_of(const Batch& batch);

 private:
  std::vector<at::Tensor> outputs_for(const Batch& batch);
  at::Tensor step(const std::string& stage, const Batch& batch, Context& ctx);

  Options options_;
  std::shared_ptr<ExportedModule> net_;
  at::Tensor leader_;
  const OptimizerConfig& optimization_;
};

}  // namespace fulmen::detail
