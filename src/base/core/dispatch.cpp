#include "base/core/dispatch.h"

#include <dlfcn.h>
#include <list>
#include <mutex>

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <fulmen/core/error.h>

#include "base/core/warning_filter.h"

namespace fulmen::detail {
namespace {

/// The last of the backends that LibTorch keeps for other libraries. Vendors take the first.
constexpr c10::DispatchKey opaque_key = c10::DispatchKey::PrivateUse3;
constexpr c10::DispatchKey opaque_autograd_key = c10::DispatchKey::AutogradPrivateUse3;

/// What this copy has registered. Other threads may be in the dispatcher at any time, so it is never
/// destroyed, and its code is never unloaded.
struct Registry {
  Registry() { keep_code_loaded(); }
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  std::mutex mutex;
  torch::Library kernels{torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__};
  torch::Library fallbacks{torch::Library::IMPL, "_", std::nullopt, __FILE__, __LINE__};
  /// An operator for each key that Fulmen has claimed, by which another copy knows that.
  torch::Library claims{torch::Library::FRAGMENT, "fulmen", std::nullopt, __FILE__, __LINE__};
  std::list<EarlierKernel> earlier;
};

/// Makes `fallback` what `key` does to operators that have no kernel for it. Returns false if a copy of
/// Fulmen has done so already.
bool claim(c10::DispatchKey key, torch::CppFunction fallback, std::string_view needed_by) {
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const std::string mark = concat("fulmen::claim_of_", key);
  if (dispatcher.findSchema({mark, ""})) return false;
  if (dispatcher.hasBackendFallbackForDispatchKey(key)) {
    throw Error(needed_by, " needs the dispatch key ", key,
                ", which another library in this process has taken; run without that library");
  }
  registry.fallbacks.fallback(torch::dispatch(key, std::move(fallback)));
  registry.claims.def((mark + "() -> ()").c_str());
  return true;
}

struct BoxedCall final : c10::OperatorKernel {
  explicit BoxedCall(c10::SafeKernelFunction given) : kernel(std::move(given)) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) const {
    kernel.callBoxed(op, keys, stack);
  }
  c10::SafeKernelFunction kernel;
};

/// One call of `observe_operators`.
struct Observation {
  OperatorObserver& observer;
  Observation* outer;
  std::exception_ptr failure = nullptr;
};

thread_local Observation* observation = nullptr;
/// The outermost operator that this thread is in, and the number of its results.
thread_local const at::RecordFunction* observed_call = nullptr;
thread_local std::size_t observed_results = 0;

/// LibTorch would swallow an exception.
void tell_observers(const std::function<void(OperatorObserver&)>& tell) {
  for (Observation* one = observation; one != nullptr; one = one->outer) {
    try {
      if (!one->failure) tell(one->observer);
    } catch (...) {
      one->failure = std::current_exception();
    }
  }
}

/// A boxed call shows its whole stack.
OperatorObserver::Values last(OperatorObserver::Values values, std::size_t count) {
  return values.slice(values.size() - std::min(count, values.size()));
}

std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  if (observation == nullptr || observed_call != nullptr) return nullptr;
  const std::optional<c10::FunctionSchema> schema = call.operator_schema();
  if (!schema) return nullptr;  // A scope that someone has named for the profiler.
  observed_call = &call;
  observed_results = schema->returns().size();
  tell_observers(
      [&](OperatorObserver& one) { one.before(*schema, last(call.inputs(), schema->arguments().size())); });
  return nullptr;
}

void leave_operator(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (observed_call != &call) return;
  const OperatorObserver::Values results(call.outputs().data(), call.outputs().size());
  tell_observers([&](OperatorObserver& one) { one.after(last(results, observed_results)); });
  observed_call = nullptr;
}

at::Tensor first_opaque_in(c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    at::Tensor found = value.isList() ? first_opaque_in(value.toListRef()) : at::Tensor();
    if (value.isTensor()) found = value.toTensor();
    if (is_opaque(found)) return found;
  }
  return {};
}

void run_on_opaque(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const at::Tensor tensor = first_opaque_in(torch::jit::last(*stack, op.schema().arguments().size()));
  TORCH_INTERNAL_ASSERT(tensor.defined());
  static_cast<const OpaqueTensor*>(tensor.unsafeGetTensorImpl())->run(op, *stack);
}

c10::DispatchKeySet opaque_keys() {
  [[maybe_unused]] static const bool is_claimed = [] {
    const auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<run_on_opaque>(); };
    for (const c10::DispatchKey key : {opaque_key, opaque_autograd_key}) {
      if (!claim(key, kernel(), "Shard::optimizer")) continue;
      // LibTorch's generic kernels would come before the fallback.
      for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
        if (name.name.starts_with("aten::")) add_kernel(name, key, kernel());
      }
    }
    return true;
  }();
  return c10::DispatchKeySet(opaque_key);
}

}  // namespace

void keep_code_loaded() {
  if (Dl_info own{}; dladdr(reinterpret_cast<void*>(&Registry::get), &own) != 0)
    dlopen(own.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

c10::DispatchKeySet keys_above_autograd() {
  [[maybe_unused]] static const bool is_first =
      claim(above_autograd, torch::CppFunction::makeFallthrough(), "this fit");
  return c10::DispatchKeySet(above_autograd);
}

const EarlierKernel* find_kernel(const c10::OperatorName& name, c10::DispatchKey key) {
  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow(name.name.c_str(), name.overload_name.c_str());
  if (!op.hasKernelForDispatchKey(key) || op.isKernelFallthroughKernel(key)) return nullptr;
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  auto call = std::make_unique<BoxedCall>(op.getComputedKernelForDispatchKey(key));
  return &registry.earlier.emplace_back(
      EarlierKernel{op, c10::KernelFunction::makeFromBoxedFunctor(std::move(call))});
}

void add_kernel(const c10::OperatorName& name, c10::DispatchKey key, torch::CppFunction kernel) {
  const WarningFilter quietly("");  // LibTorch warns of a kernel that takes another's place.
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  registry.kernels.impl(c10::toString(name).c_str(), torch::dispatch(key, std::move(kernel)));
}

void observe_operators(OperatorObserver& observer, const std::function<void()>& work) {
  Observation own{.observer = observer, .outer = observation};
  const at::CallbackHandle callback =
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION}));
  observation = &own;
  const auto leave = c10::make_scope_exit([&, call = std::exchange(observed_call, nullptr)] {
    observation = own.outer;
    observed_call = call;
    at::removeCallback(callback);
  });
  const at::RecordFunctionGuard enabled(true);
  work();
  if (own.failure) std::rethrow_exception(own.failure);
}

OpaqueTensor::OpaqueTensor(caffe2::TypeMeta type, at::Device device)
    : c10::TensorImpl(opaque_keys(), type, device) {}

bool is_opaque(const at::Tensor& tensor) {
  return tensor.key_set().has(opaque_key);
}

}  // namespace fulmen::detail
