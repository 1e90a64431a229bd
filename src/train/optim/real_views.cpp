#include "train/optim/real_views.h"

#include <torch/optim.h>

#include "base/core/binary.h"
#include "train/optim/optimizer_state.h"

namespace fulmen::detail {
namespace {

template <class... Kinds>
bool is_one_of(const torch::optim::Optimizer& optimizer) {
  return (... || (dynamic_cast<const Kinds*>(&optimizer) != nullptr));
}

/// LibTorch starts only the real part of Adagrad's sum at `initial_accumulator_value`.
void start_both_parts(torch::optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  if (found == optimizer.state().end()) return;
  auto* state = dynamic_cast<torch::optim::AdagradParamState*>(found->second.get());
  if (state != nullptr && state->step() == 0) at::imag(state->sum()).copy_(at::real(state->sum()));
}

}  // namespace

bool needs_real_views(const torch::optim::Optimizer& optimizer) {
  namespace optim = torch::optim;
  const auto has_complex = [](const optim::OptimizerParamGroup& group) {
    return std::ranges::any_of(group.params(), &at::Tensor::is_complex);
  };
  return std::ranges::any_of(optimizer.param_groups(), has_complex) &&
         is_one_of<optim::Adagrad, optim::Adam, optim::AdamW, optim::LBFGS, optim::RMSprop>(optimizer);
}

RealViews::RealViews(torch::optim::Optimizer& optimizer) : optimizer_(optimizer) {
  enter();
}

void RealViews::suspended(const std::function<void()>& work) {
  leave();
  work();
  enter();
}

// With `variable_data`, autograd does not keep a chain of views that would grow with each step.
void RealViews::enter() {
  if (is_one_of<torch::optim::LBFGS>(optimizer_)) {  // It can flatten a gradient in no other layout.
    for (const at::Tensor& parameter : parameters_of(optimizer_)) {
      at::Tensor& gradient = parameter.mutable_grad();
      if (gradient.defined() && !gradient.is_sparse()) gradient = gradient.contiguous();
    }
  }
  if (!needs_real_views(optimizer_)) return;
  for (auto& group : optimizer_.param_groups()) {
    for (at::Tensor& parameter : group.params()) {
      // LBFGS steps all its parameters as one, so it needs a view even of one that has no gradient.
      const at::Tensor& gradient = parameter.grad();
      if (!parameter.is_complex() || (!gradient.defined() && is_element_wise(optimizer_))) continue;
      start_both_parts(optimizer_, parameter);
      convert_state_of(optimizer_, {parameter}, [](const at::Tensor& state, const at::Tensor& /*parameter*/) {
        return real_view(state).variable_data();
      });
      const at::Tensor view = real_view(parameter).variable_data();
      if (gradient.defined()) view.mutable_grad() = real_view(gradient.to_dense().resolve_conj());
      swaps_.emplace_back(&parameter, view);
    }
  }
  for (auto& [held, other] : swaps_) swap_in_optimizer(optimizer_, *held, other);
}

void RealViews::leave() {
  for (auto& [held, other] : std::exchange(swaps_, {})) {
    swap_in_optimizer(optimizer_, *held, other);
    held->unsafeGetTensorImpl()->bump_version();
    convert_state_of(optimizer_, {*held}, [](const at::Tensor& state, const at::Tensor& /*parameter*/) {
      return at::view_as_complex(state).variable_data();
    });
  }
}

}  // namespace fulmen::detail
