#pragma once

#include <vector>

#include <torch/optim/optimizer.h>

namespace fulmen::detail {

/// Whether the optimizer is one of LibTorch's that would step a complex parameter wrongly, and holds one.
/// They square a gradient, where PyTorch's square each of its two parts.
bool needs_real_views(const torch::optim::Optimizer& optimizer);

/// While it lives, such an optimizer has each complex parameter as pairs of real numbers, with its gradient
/// and its state. That is how PyTorch steps them.
class RealViews {
 public:
  explicit RealViews(torch::optim::Optimizer& optimizer);
  RealViews(const RealViews&) = delete;
  RealViews& operator=(const RealViews&) = delete;
  ~RealViews() { leave(); }

  /// Runs `work`, which may compute new gradients, with the parameters themselves back in the optimizer.
  void suspended(const std::function<void()>& work);

 private:
  void enter();
  void leave();

  torch::optim::Optimizer& optimizer_;
  /// The place of each view in the optimizer, and the parameter that belongs there.
  std::vector<std::pair<at::Tensor*, at::Tensor>> swaps_;
};

}  // namespace fulmen::detail
