#include "compute/kernels/kernel_scope.h"

#include <ATen/Context.h>

#include <fulmen/core/error.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

/// What has been measured to gain on this processor.
KernelChoice available_kernels() {
#ifdef __x86_64__
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  // MKL, which has LibTorch's products, uses under half of an AMD core.
  return {.tuned_products = avx512 && __builtin_cpu_is("amd") && at::hasMKL() && at::hasMKLDNN(),
          .fused_operators = avx512};
#else
  return {};
#endif
}

/// What one dispatch key does. Making it takes milliseconds, as it visits every operator. It is never
/// destroyed, as other threads may be in the dispatcher at exit.
struct KeyRoutes {
  KeyRoutes(c10::DispatchKey key, std::initializer_list<void (*)(torch::Library&)> routes)
      : all(torch::Library::IMPL, "_", key, __FILE__, __LINE__),
        aten(torch::Library::IMPL, "aten", key, __FILE__, __LINE__) {
    if (c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) return;
    all.fallback(torch::CppFunction::makeFallthrough());
    for (const auto add_routes : routes) add_routes(aten);
    keys = c10::DispatchKeySet(key);
  }

  torch::Library all;
  torch::Library aten;
  /// Empty if the key has another use in this process.
  c10::DispatchKeySet keys;
};

c10::DispatchKeySet keys_above_autograd() {
  static const auto* const above =
      new KeyRoutes(above_autograd, {route_batch_norm, route_cross_entropy, route_linear, route_writes});
  return above->keys;
}

c10::DispatchKeySet choose_kernels(KernelChoice wanted) {
  static const KernelChoice available = available_kernels();
  chosen_kernels = {.tuned_products = wanted.tuned_products && available.tuned_products,
                    .fused_operators = wanted.fused_operators && available.fused_operators};
  c10::DispatchKeySet keys;
  if (chosen_kernels.tuned_products || chosen_kernels.fused_operators) {
    static const auto* const below =
        new KeyRoutes(below_autograd,
                      {route_activations, route_adam, route_first_convolution, route_images, route_products});
    keys = keys | below->keys;
  }
  if (wanted.intercepts) return keys | intercepting_keys();
  return chosen_kernels.fused_operators ? keys | keys_above_autograd() : keys;
}

}  // namespace

c10::DispatchKeySet intercepting_keys() {
  if (!keys_above_autograd().empty()) return keys_above_autograd();
  throw Error("sync_batchnorm, channels_last and manual optimization need the dispatch key ", above_autograd,
              ", which another library in this process has taken; run the fit without that library");
}

KernelScope::KernelScope(KernelChoice wanted) : outer_(chosen_kernels), keys_(choose_kernels(wanted)) {}

KernelScope::~KernelScope() {
  chosen_kernels = outer_;
}

}  // namespace fulmen::detail
