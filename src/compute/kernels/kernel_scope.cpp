#include "compute/kernels/kernel_scope.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <fulmen/core/error.h>

#include "compute/kernels/interceptor.h"
#include "compute/kernels/routes.h"
#include "compute/kernels/write_watch.h"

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

/// The routes may be those of another copy of Fulmen.
c10::DispatchKeySet intercepting_keys() {
  keys_above_autograd();
  static const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::batch_norm", "");
  if (op.hasKernelForDispatchKey(above_autograd)) return c10::DispatchKeySet(above_autograd);
  throw Error("sync_batchnorm, channels_last and manual optimization need the dispatch key ", above_autograd,
              ", which another library in this process has taken; run the fit without that library");
}

struct OwnInterceptor final : Interceptor {
  std::optional<at::Tensor> batch_norm(const at::Tensor& input, const BatchNormState& state, double momentum,
                                       double eps) override {
    return syncs_batch_norm() ? batch_norm_of_ranks(input, state, momentum, eps) : std::nullopt;
  }
  at::Tensor alone(const std::function<at::Tensor()>& work) override {
    const auto leave =
        c10::make_scope_exit([outer = std::exchange(running_step, nullptr)] { running_step = outer; });
    return work();
  }
  void note_write(const at::Tensor& tensor) override { WriteWatch::note_write(tensor); }
};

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
  return chosen_kernels.fused_operators ? keys | keys_above_autograd() : keys;
}

}  // namespace

Interception::Interception()
    : keys_(intercepting_keys()), interceptor_(Interceptor::slot(), std::make_shared<OwnInterceptor>()) {}

KernelScope::KernelScope(KernelChoice wanted) : outer_(chosen_kernels), keys_(choose_kernels(wanted)) {
  if (wanted.intercepts) interception_.emplace();
}

KernelScope::~KernelScope() {
  chosen_kernels = outer_;
}

}  // namespace fulmen::detail
