#pragma once

#include "command/array_data.h"
#include "command/losses.h"
#include "command/optimizer_config.h"

namespace fulmen::detail {

/// The `model` section: a model from a file, and its loss. Its state has exactly the Python model's names.
class FileModel : public Model<ArrayBatch> {
 public:
  struct Options {
    std::filesystem::path evaluation_file;
    std::filesystem::path file;
    std::optional<Loss> loss;
    /// A TorchScript file holds code, so it is loaded only with this.
    bool torchscript = false;
    FULMEN_FIELDS(evaluation_file, file, loss, torchscript)
  };

  FileModel(const Options& options, const OptimizerConfig& optimization);

  std::vector<std::string> input_names() const;

  void train(bool on = true) override;
  Optimizers configure_optimizers(Context& ctx) override;
  at::Tensor training_step(const Batch& batch, Context& ctx) override { return step("train", batch, ctx); }
  void validation_step(const Batch& batch, Context& ctx) override { step("val", batch, ctx); }
  void test_step(const Batch& batch, Context& ctx) override { step("test", batch, ctx); }
  void predict_step(const Batch& batch, Context& ctx) override;

 private:
  std::vector<at::Tensor> outputs_for(const Batch& batch);
  at::Tensor step(const std::string& stage, const Batch& batch, Context& ctx);

  std::shared_ptr<ExportedModule> net_;
  at::Tensor leader_;
  std::optional<Loss> loss_;
  const OptimizerConfig& optimization_;
};

}  // namespace fulmen::detail
