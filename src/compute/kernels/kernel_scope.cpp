#include "compute/kernels/kernel_scope.h"

#include <mutex>

#include <ATen/Version.h>
#include <ATen/record_function.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

c10::DispatchKeySet install_above_autograd() {
  static const c10::DispatchKeySet keys = [] {
    const c10::DispatchKeySet claimed = keys_above_autograd();
    route_batch_norm();
    route_cross_entropy();
    route_hardtanh();
    route_linear();
    route_recurrent_layers();
    route_writes();
    return claimed;
  }();
  return keys;
}

void install_below_autograd() {
  static std::once_flag once;
  std::call_once(once, [] {
    route_activations();
    route_adam();
    route_attention();
    route_bernoulli();
    route_channel_norms();
    route_convolution();
    route_images();
    route_indexing();
    route_layer_norm();
    route_products();
  });
}

}  // namespace

const VectorKernels* best_vector_kernels() {
  const std::string instructions = at::get_cpu_capability();
  if (instructions == "AVX512") return &avx512_kernels;
  return instructions == "AVX2" ? &avx2_kernels : nullptr;
}

void mark_as_served(const char* name) {
  if (auto listeners = at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE))
    at::RecordFunction(*std::move(listeners)).before(std::string("fulmen: ") + name);
}

Interception::Interception() : keys_(install_above_autograd()) {}

KernelScope::KernelScope(KernelChoice wanted) : outer_(chosen_kernels) {
  static const bool are_available = best_vector_kernels() != nullptr;
  const KernelChoice chosen{.tuned_kernels = wanted.tuned_kernels && are_available,
                            .fused_nodes = wanted.fused_nodes && are_available};
  if (chosen.tuned_kernels) install_below_autograd();
  if (chosen.fused_nodes || wanted.intercepts) interception_.emplace();
  chosen_kernels = chosen;
}

KernelScope::~KernelScope() {
  chosen_kernels = outer_;
}

}  // namespace fulmen::detail
