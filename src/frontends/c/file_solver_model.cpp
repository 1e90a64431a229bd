#include "frontends/c/file_solver_model.h"

#include <c10/util/ScopeExit.h>

#include "frontends/recipe/model/file_model.h"
#include "frontends/solver/solver_batches.h"

namespace fulmen::detail {
namespace {

struct ScoringFileModel final : FileModel {
  using FileModel::FileModel;

  void predict_step(const Batch& batch, Context& ctx) override {
    if (!scores) {
      FileModel::predict_step(batch, ctx);
    } else if (!trial_loss(batch, &ctx).isfinite().item<bool>() &&
               !all_moderate(changed(
                   batch, [](const at::Tensor& tensor) { return tensor.to(at::kFloat).contiguous(); }))) {
      throw Error(
          "an input or a target has a NaN, an infinity or a huge value, which would spoil the weights; leave "
          "those samples out");
    }
  }

  bool scores = false;
};

class FileSolverModel final : public SolverModel {
 public:
  std::vector<Binding> sections() override {
    return {bind_option("model", options_), optimization_.bind_optimizer(), optimization_.bind_scheduler()};
  }

  void build() override { model_.emplace(options_, optimization_, FileModel::Use::solver); }
  void load_weights(Trainer& trainer, const RunOptions& options) override {
    trainer.predict(*model_, stream_loader([] { return c::Batch(); }), options);
  }
  StepperBase start(Trainer& trainer, const RunOptions& options) override {
    return trainer.stepper(*model_, options);
  }

  AnyBatch batch_of(c::Batch arrays) const override { return AnyBatch::of(std::move(arrays)); }

  void try_loss(const std::function<void()>& predict) override {
    const auto leave = c10::make_scope_exit([&] { model_->scores = false; });
    model_->scores = true;
    predict();
  }

  Predictor predictor(const c::Batch& example, Context& ctx) override {
    return model_->predictor(example, ctx);
  }
  void show_data(const std::optional<c::Batch>& first, const std::vector<at::Tensor>& outputs,
                 Context& ctx) override {
    model_->fit_to_first(first, outputs, ctx);
  }
  double in_users_units(double loss, const Metrics& logged) const override {
    return model_->options().standardize == true ? logged.at("train_loss") : loss;
  }
  bool has_own_weights() const override { return !options_.file.empty() || !options_.weights.empty(); }

 private:
  FileModel::Options options_;
  OptimizerConfig optimization_;
  std::optional<ScoringFileModel> model_;
};

}  // namespace

std::unique_ptr<SolverModel> file_solver_model() {
  return std::make_unique<FileSolverModel>();
}

}  // namespace fulmen::detail
