#include "train/step/gradients.h"

#include <unordered_set>

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/utils.h>

#include "base/core/binary.h"
#include "base/core/text.h"
#include "compute/devices/numerics.h"
#include "distributed/comm/sharded_tensor.h"
#include "distributed/comm/values.h"
#include "train/optim/parameters.h"
#include "train/optim/sharded_optimizer.h"

namespace fulmen::detail {
namespace {

bool has_sharded_gradient(const std::vector<at::Tensor>& parameters) {
  return std::ranges::any_of(parameters,
                             [](const at::Tensor& parameter) { return is_sharded(parameter.grad()); });
}

/// The values that this rank answers for, in dense real tensors that are not empty.
std::vector<at::Tensor> gradient_values(const Group& group, const std::vector<at::Tensor>& parameters) {
  const bool sharded = has_sharded_gradient(parameters);
  std::vector<at::Tensor> all;
  for (const at::Tensor& parameter : parameters) {
    at::Tensor& gradient = parameter.mutable_grad();
    if (!gradient.defined()) continue;
    if (sharded && !is_sharded(gradient)) {  // A hook has put its own there.
      gradient = make_sharded(parameter, shard_of(gradient, parameter, group), group);
    }
    if (gradient.is_sparse()) gradient = gradient.coalesce();
    if (gradient.is_conj()) gradient = gradient.resolve_conj();
    const at::Tensor values = gradient.is_sparse() ? gradient._values() : local_shard(gradient);
    if (values.numel() > 0) all.push_back(real_view(values));
  }
  return all;
}

/// Nodes, with the key of a hook on each.
using NodeHooks = std::vector<std::pair<torch::autograd::Node*, std::uintptr_t>>;

struct NanFilter final : torch::autograd::FunctionPostHook {
  using Gradients = torch::autograd::variable_list;

  Gradients operator()(const Gradients& outputs, const Gradients& /*inputs*/) override {
    Gradients filtered = outputs;
    for (at::Tensor& gradient : filtered) {
      if (gradient.defined()) gradient = gradient.nan_to_num(0, 0, 0);
    }
    return filtered;
  }
};

/// A batch that is left out may have a loss of 0 / 0. Its NaN must end where it arises, or it would swallow
/// the gradients that other ranks send back through batch norm.
NodeHooks filter_nodes_of(const at::Tensor& loss) {
  NodeHooks filters;
  std::unordered_set<const torch::autograd::Node*> seen = {nullptr};
  for (std::vector<torch::autograd::Node*> open = {loss.grad_fn().get()}; !open.empty();) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    if (!seen.insert(node).second) continue;
    filters.emplace_back(node, node->add_post_hook(std::make_unique<NanFilter>()));
    for (const auto& edge : node->next_edges()) open.push_back(edge.function.get());
  }
  return filters;
}

}  // namespace

void expect_loss(const at::Tensor& loss, const char* origin) {
  if (!loss.defined() || loss.numel() != 1) {
    throw Error(origin, ' ', tensor_text(loss), "; the loss must be a scalar, such as its mean()");
  }
  if (loss.is_complex()) {
    throw Error(origin, ' ', tensor_text(loss),
                "; the loss must be a real scalar, such as abs().square().mean()");
  }
  if (!loss.requires_grad()) {
    throw Error(origin,
                " a loss that has no gradient; compute it from the parameters, without detach() or item()");
  }
}

void add_gradients(const at::Tensor& loss, double factor, bool retain_graph, BackwardPlan* plan) {
  // In float32 at least, which holds the scaler's factor. A lazy device must get one program for all factors.
  const at::Tensor scaled = factor == 1 && loss.is_cpu()
                                ? loss
                                : loss.to(at::promote_types(loss.scalar_type(), at::kFloat)) *
                                      varying_number(factor, loss.options());
  const auto filters = factor == 0 ? filter_nodes_of(scaled) : NodeHooks();
  const auto unhook = c10::make_scope_exit([&] {
    for (const auto& [node, key] : filters) node->del_post_hook(key);
  });
  if (plan == nullptr || factor == 0 || !plan->try_backward(scaled, retain_graph))
    scaled.backward({}, retain_graph);
}

void keep_own_gradients(const std::vector<at::Tensor>& parameters, const Group& group) {
  for (const at::Tensor& parameter : parameters) {
    if (parameter.requires_grad()) parameter.mutable_grad() = as_own_gradient(parameter.grad(), group);
  }
}

void average_frozen_gradients(Group& group, std::vector<at::Tensor> parameters) {
  std::erase_if(parameters, [](const at::Tensor& parameter) { return parameter.requires_grad(); });
  if (parameters.empty()) return;
  Offer offer;
  for (const at::Tensor& parameter : parameters) offer.numbers.push_back(parameter.grad().defined() ? 1 : 0);
  const Totals holders =
      group.exchange(concat("the gradients of ", parameters.size(), " frozen parameters"), std::move(offer));
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    if (holders.sums[i] == 0) continue;
    at::Tensor& gradient = parameters[i].mutable_grad();
    gradient = gradient.defined() ? gradient.to_dense() : torch::zeros_like(parameters[i]);
    group.all_reduce(gradient, Reduce::mean);
  }
}

bool gradients_are_finite(Group& group, const std::vector<at::Tensor>& parameters) {
  const bool finite = GradScaler::usable(gradient_values(group, parameters));
  return has_sharded_gradient(parameters) ? !on_any_rank(group, "the search for overflow", !finite) : finite;
}

void clip_gradients(Group& group, const std::vector<at::Tensor>& parameters, double limit,
                    ClipAlgorithm algorithm) {
  const torch::NoGradGuard no_grad;
  const std::vector<at::Tensor> gradients = gradient_values(group, parameters);
  if (algorithm == ClipAlgorithm::value) {
    if (gradients.empty()) return;
    at::_foreach_clamp_min_(gradients, -limit);
    at::_foreach_clamp_max_(gradients, limit);
    return;
  }
  at::Tensor norm = gradients.empty() ? torch::zeros({}) : torch::stack(at::_foreach_norm(gradients)).norm();
  if (has_sharded_gradient(parameters)) {
    const double squares = sum_of_ranks(group, "the norm of the gradients", std::pow(norm.item<double>(), 2));
    norm = torch::scalar_tensor(std::sqrt(squares), torch::kDouble);
  }
  const at::Tensor factor = ((norm + 1e-6).reciprocal() * limit).clamp_max(1);  // It rounds as Python does.
  // On a device, looking would cost more than multiplying.
  if (gradients.empty() || (factor.is_cpu() && factor.item<double>() == 1)) return;
  factor.is_cpu() ? at::_foreach_mul_(gradients, factor.item()) : at::_foreach_mul_(gradients, factor);
}

}  // namespace fulmen::detail
