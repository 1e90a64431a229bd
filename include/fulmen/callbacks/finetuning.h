#pragma once

#include <string>
#include <vector>

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/context.h>

namespace fulmen {

struct BackboneFinetuningOptions {
  /// The submodule's name.
  std::string backbone = "backbone";
  /// Its first rate, over that of the optimizer's first group.
  double backbone_initial_ratio_lr = 0.1;
  /// That ratio is multiplied by this in each later epoch.
  double growth = 2;
  /// Whether the ratio stops at 1.
  bool should_align = true;
  /// Whether its batch norm layers train from the start. If not, their statistics are frozen too.
  bool train_bn = true;
  /// The first epoch in which it trains, from 0.
  Count unfreeze_backbone_at_epoch = 10;
};

/// Freezes a submodule, and later gives it to the first optimizer as a parameter group of its own.
/// `configure_optimizers` may include its parameters or leave them out.
class BackboneFinetuning : public Callback {
 public:
  using Options = BackboneFinetuningOptions;
  explicit BackboneFinetuning(Options options = {});

  void setup(Context& ctx) override;
  void on_fit_start(Context& ctx) override;
  void on_train_start(Context& ctx) override;
  void on_train_epoch_start(Context& ctx) override;
  void on_train_batch_start(Context& ctx) override;
  Value save_state() const override;
  void load_state(const Value& state) override;

 private:
  /// Returns the parameters that it changed.
  std::vector<at::Tensor> set_trainable(const Context& ctx, bool trainable) const;
  void unfreeze(const Context& ctx);
  void adopt_batch_norms(const Context& ctx);

  Options options_;
  bool unfrozen_ = false;
  bool adopted_ = false;
  std::size_t group_ = 0;
};

}  // namespace fulmen
