#include "train/optim/fused_step.h"

#include <algorithm>
#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/optim.h>

namespace fulmen::detail {
namespace {

namespace optim = torch::optim;
using Tensors = std::vector<at::Tensor>;

// The kernels walk a parameter, its gradient and its state as flat arrays.
bool same_layout(const at::Tensor& parameter, const at::Tensor& other) {
  if (!other.defined()) return true;
  if (other.layout() != at::kStrided || other.dtype() != parameter.dtype() ||
      other.sizes() != parameter.sizes()) {
    return false;
  }
  return other.strides() == parameter.strides() || (other.is_contiguous() && parameter.is_contiguous());
}

bool same_layout(const at::Tensor& parameter, const optim::SGDParamState& state) {
  return same_layout(parameter, state.momentum_buffer());
}

template <class AdamState>
bool same_layout(const at::Tensor& parameter, const AdamState& state) {
  return same_layout(parameter, state.exp_avg()) && same_layout(parameter, state.exp_avg_sq()) &&
         same_layout(parameter, state.max_exp_avg_sq());
}

template <class State>
bool can_fuse(optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    const at::Tensor* first = nullptr;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      if (first == nullptr) first = &parameter;
      const bool full_precision =
          parameter.scalar_type() == at::kFloat || parameter.scalar_type() == at::kDouble;
      // TorchTPU has such kernels too, but they destroy every clone of a weight that they step.
      if (!(parameter.is_cuda() || (parameter.is_cpu() && full_precision)) ||
          !parameter.is_floating_point() || parameter.device() != first->device() ||
          parameter.dtype() != first->dtype() || !parameter.is_non_overlapping_and_dense() ||
          !same_layout(parameter, parameter.grad())) {
        return false;
      }
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state != optimizer.state().end() &&
          !same_layout(parameter, static_cast<const State&>(*state->second))) {
        return false;
      }
    }
  }
  return true;
}

template <class State>
State& state_of(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (!state) state = std::make_unique<State>();
  return static_cast<State&>(*state);
}

at::Tensor& or_zeros(at::Tensor& moment, const at::Tensor& parameter) {
  if (!moment.defined()) moment = at::zeros_like(parameter);
  return moment;
}

void step_sgd(optim::Optimizer& optimizer, const optim::OptimizerParamGroup& group) {
  const auto& options = static_cast<const optim::SGDOptions&>(group.options());
  struct Call {
    Tensors parameters, gradients, buffers;
  };
  Call starting;  // Parameters whose momentum begins with this gradient.
  Call running;
  for (const at::Tensor& parameter : group.params()) {
    if (!parameter.grad().defined()) continue;
    Call* call = &running;
    if (options.momentum() != 0) {
      at::Tensor& buffer = state_of<optim::SGDParamState>(optimizer, parameter).momentum_buffer();
      if (!buffer.defined()) call = &starting;
      call->buffers.push_back(or_zeros(buffer, parameter));
    }
    call->parameters.push_back(parameter);
    call->gradients.push_back(parameter.grad());
  }
  for (const Call* call : {&starting, &running}) {
    if (call->parameters.empty()) continue;
    at::_fused_sgd_(call->parameters, call->gradients, call->buffers, options.weight_decay(),
                    options.momentum(), options.lr(), options.dampening(), options.nesterov(),
                    /*maximize=*/false,
                    /*is_first_step=*/call == &starting);
  }
}

template <class Options, class State>
void step_adam(optim::Optimizer& optimizer, const optim::OptimizerParamGroup& group) {
  const auto& options = static_cast<const Options&>(group.options());
  Tensors parameters;
  Tensors gradients;
  Tensors exp_avgs;
  Tensors exp_avg_sqs;
  Tensors max_exp_avg_sqs;
  Tensors steps;
  for (Tensors* list : {&parameters, &gradients, &exp_avgs, &exp_avg_sqs, &steps}) {
    list->reserve(group.params().size());
  }
  std::int64_t previous_step = -1;
  for (const at::Tensor& parameter : group.params()) {
    if (!parameter.grad().defined()) continue;
    auto& state = state_of<State>(optimizer, parameter);
    parameters.push_back(parameter);
    gradients.push_back(parameter.grad());
    exp_avgs.push_back(or_zeros(state.exp_avg(), parameter));
    exp_avg_sqs.push_back(or_zeros(state.exp_avg_sq(), parameter));
    if (options.amsgrad()) max_exp_avg_sqs.push_back(or_zeros(state.max_exp_avg_sq(), parameter));
    const std::int64_t step = ++state.step();
    steps.push_back(step == previous_step ? steps.back()
                                          : at::scalar_tensor(step, parameter.options().dtype(at::kFloat)));
    previous_step = step;
  }
  if (parameters.empty()) return;
  const auto [beta1, beta2] = options.betas();
  if constexpr (std::same_as<Options, optim::AdamWOptions>) {
    at::_fused_adamw_(parameters, gradients, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, options.lr(),
                      beta1, beta2, options.weight_decay(), options.eps(), options.amsgrad(),
                      /*maximize=*/false);
  } else {
    at::_fused_adam_(parameters, gradients, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, options.lr(),
                     beta1, beta2, options.weight_decay(), options.eps(), options.amsgrad(),
                     /*maximize=*/false);
  }
}

template <class Kind, class State, class Step>
bool try_step(optim::Optimizer& optimizer, const Step& step) {
  if (typeid(optimizer) != typeid(Kind) || !can_fuse<State>(optimizer)) return false;
  const at::AutoDispatchBelowADInplaceOrView without_autograd;
  for (const auto& group : optimizer.param_groups()) {
    step(optimizer, group);
    for (const at::Tensor& parameter : group.params()) {
      // The kernels do not, and autograd could not tell that an old graph is stale.
      if (parameter.grad().defined()) parameter.unsafeGetTensorImpl()->bump_version();
    }
  }
  return true;
}

}  // namespace

bool try_fused_step(optim::Optimizer& optimizer) {
  return try_step<optim::Adam, optim::AdamParamState>(optimizer,
                                                      step_adam<optim::AdamOptions, optim::AdamParamState>) ||
         try_step<optim::AdamW, optim::AdamWParamState>(
             optimizer, step_adam<optim::AdamWOptions, optim::AdamWParamState>) ||
         try_step<optim::SGD, optim::SGDParamState>(optimizer, step_sgd);
}

}  // namespace fulmen::detail
