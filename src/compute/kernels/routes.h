#pragma once

#include <ATen/Operators.h>

#include "base/core/dispatch.h"
#include "compute/kernels/kernel_choice.h"
#include "compute/kernels/operands.h"

// How an operator gets from LibTorch's dispatcher to one of Fulmen's kernels.
namespace fulmen::detail {

/// Leaves a mark such as "fulmen: aten::mm" in a trace of PyTorch's profiler, if one is running.
void mark_as_served(const char* name);

template <class Op, auto kernel, c10::DispatchKey key, class Schema = typename Op::schema>
struct Route;

template <class Op, auto kernel, c10::DispatchKey key, class Result, class... Arguments>
struct Route<Op, kernel, key, Result(Arguments...)> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher wants the operator's own signature.
  static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
    constexpr auto ordinary = key == below_autograd ? c10::DispatchKey::CPU : c10::DispatchKey::AutogradCPU;
    const bool is_chosen = key == below_autograd ? chosen_kernels.tuned_kernels : chosen_kernels.fused_nodes;
    if (is_chosen && keys_after(key, keys).highestPriorityTypeId() == ordinary) {
      if constexpr (std::is_void_v<Result>) {
        if (kernel(arguments...)) {
          mark_as_served(Op::name);
          return;
        }
      } else if (auto result = kernel(arguments...)) {
        mark_as_served(Op::name);
        return *std::move(result);
      }
    }
    return Detour<Op, key>::go_on(keys, arguments...);
  }
};

/// Offers each call of `Op` on dense CPU tensors to `kernel`, which returns nothing, null or false to leave
/// it to LibTorch. So a kernel need not explain what is wrong with its arguments.
template <class Op, auto kernel, c10::DispatchKey key = below_autograd>
void route() {
  Detour<Op, key>::template install<Route<Op, kernel, key>::call>();
}

// Above autograd.
void route_batch_norm();
void route_cross_entropy();
void route_hardtanh();
void route_linear();
void route_recurrent_layers();
void route_writes();
// Below it.
void route_activations();
void route_adam();
void route_attention();
void route_bernoulli();
void route_channel_norms();
void route_convolution();
void route_images();
void route_indexing();
void route_layer_norm();
void route_products();

}  // namespace fulmen::detail
