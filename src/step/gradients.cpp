#include "step/gradients.h"

#include <c10/util/ScopeExit.h>
#include <torch/utils.h>

#include "core/text.h"
#include "optim/parameters.h"

namespace fulmen::detail {

void expect_loss(const at::Tensor& loss, const char* origin) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error(origin, ' ', tensor_text(loss), "; the loss must be a scalar, such as its mean()");
  }
  if (!loss.requires_grad()) {
    throw Error(origin,
                " a loss that has no gradient; compute it from the parameters, without detach() or item()");
  }
}

void add_gradients(const at::Tensor& loss, double factor, bool retain_graph, BackwardPlan* plan) {
  std::vector<std::pair<at::Tensor, unsigned>> filters;
  for (const at::Tensor& leaf : factor == 0 ? leaves_of(loss) : std::vector<at::Tensor>()) {
    filters.emplace_back(leaf, leaf.register_hook([](const at::Tensor& gradient) {
      return gradient.defined() ? gradient.nan_to_num(0, 0, 0) : gradient;
    }));
  }
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& [leaf, filter] : filters) leaf.remove_hook(filter);
  });
  // In float32 at least, which holds the scaler's factor.
  const at::Tensor scaled =
      factor == 1 ? loss : loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) * factor;
  if (plan == nullptr || factor == 0 || !plan->try_backward(scaled, retain_graph))
    scaled.backward({}, retain_graph);
}

void clip_gradients(const std::vector<at::Tensor>& parameters, double limit, ClipAlgorithm algorithm) {
  const torch::NoGradGuard no_grad;
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    gradients.push_back(gradient.is_sparse() ? gradient._values() : gradient);
  }
  if (gradients.empty()) return;
  if (algorithm == ClipAlgorithm::value) {
    for (const at::Tensor& gradient : gradients) gradient.clamp_(-limit, limit);
    return;
  }
  const at::Tensor norm = torch::stack(at::_foreach_norm(gradients)).norm();
  const at::Tensor factor = (limit / (norm + 1e-6)).clamp_max(1);
  // On a device, looking would cost more than multiplying.
  if (factor.is_cpu() && factor.item<double>() == 1) return;
  for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
}

}  // namespace fulmen::detail
