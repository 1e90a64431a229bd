#include "train/optim/fused_step.h"
#include "train/optim/optimizer.h"
#include "train/optim/parameters.h"
#include "train/optim/real_views.h"

namespace fulmen::detail {

void Optimizer::step(bool may_fuse) {
  const RealViews views(held_);
  if (!may_fuse || !try_fused_step(held_)) held_.step(nullptr);
}

void Optimizer::step_with_closure(const std::function<void()>& recompute,
                                  const std::function<at::Tensor()>& loss) {
  RealViews views(held_);
  const auto weights_version = [this] {
    std::int64_t version = 0;
    for (const at::Tensor& parameter : parameters_of(held_)) version += parameter._version();
    return version;
  };
  // The first call gets what was just computed, unless the optimizer has moved the weights before it.
  std::int64_t computed_for = weights_version();
  held_.step([&] {
    if (std::exchange(computed_for, -1) != weights_version()) views.suspended(recompute);
    return loss();
  });
}

}  // namespace fulmen::detail
