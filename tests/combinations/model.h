#pragma once

#include <fulmen/exported/exported_module.h>

#include "combinations/data.h"

namespace fulmen::testing {

/// A small regressor with the drawn traits. `Batch` is `Tokens` or `TwoParts`.
template <class Batch>
class DrawnModel : public Model<Batch, Tokens> {
 public:
  explicit DrawnModel(const Choices& choices);

  torch::Tensor training_step(const Batch& batch, Context& ctx) override;
  void validation_step(const Tokens& batch, Context& ctx) override;
  Optimizers configure_optimizers(Context& ctx) override;
  void on_validation_epoch_end(Context& ctx) override;
  void on_train_epoch_end(Context& ctx) override;
  void on_fit_end(Context& ctx) override;

  /// Each epoch's and each validation's metrics.
  std::vector<Metrics> history;
  /// The outside tensor as the ranks left it, since ddp_spawn hands back only what is registered.
  torch::Tensor final_outside;

 private:
  torch::Tensor forward(const torch::Tensor& x);
  torch::Tensor loss_of(const std::vector<Tokens>& parts, Context& ctx);
  torch::Tensor training_loss(const Batch& batch, Context& ctx);
  void optimize(const Batch& batch, Context& ctx);
  void step_scheduler(const std::string& interval, const Context& ctx) const;
  void record(const std::vector<std::string>& names, const Context& ctx);

  Choices choices_;
  torch::nn::Linear backbone_ = this->register_module("backbone", torch::nn::Linear(4, 8));
  torch::nn::Linear head_ = this->register_module("head", torch::nn::Linear(8, 3));
  torch::nn::BatchNorm1d norm_ = nullptr;
  std::shared_ptr<ExportedModule> exported_;
  torch::Tensor decoder_;
  torch::Tensor filter_;
  torch::Tensor stencil_;
  torch::Tensor outside_;
};

}  // namespace fulmen::testing
