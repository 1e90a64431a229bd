#pragma once

#include <functional>

#include <torch/library.h>

// Every way in which Fulmen steps into LibTorch's dispatcher. They use only what LibTorch sets aside for
// other libraries, so they hold from one of its releases to the next.
//
// A process may have several copies of Fulmen, as a solver with a model in C++ does. Each copy has its own
// state, and passes the calls that are not its business to the copy that came before it.
namespace fulmen::detail {

/// A thread comes here only while it includes `keys_above_autograd`.
inline constexpr c10::DispatchKey above_autograd = c10::DispatchKey::DeferredInit;
/// Every thread comes here, just before the device's kernel. Kernels here keep LibTorch's derivatives.
inline constexpr c10::DispatchKey below_autograd = c10::DispatchKey::BackendSelect;

/// Others may call this copy of Fulmen from now on, so `dlclose` must leave it.
void keep_code_loaded();

/// Throws if another library has taken the key.
c10::DispatchKeySet keys_above_autograd();

inline c10::DispatchKeySet keys_after(c10::DispatchKey key, c10::DispatchKeySet keys) {
  return keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key);
}

/// The kernel that an operator had for a key, before this copy of Fulmen put its own there.
struct EarlierKernel {
  c10::OperatorHandle op;
  c10::KernelFunction kernel;
};

/// Null if there is none. It lives for ever.
const EarlierKernel* find_kernel(const c10::OperatorName& name, c10::DispatchKey key);
void add_kernel(const c10::OperatorName& name, c10::DispatchKey key, torch::CppFunction kernel);

/// Leads the calls of `Op` through a kernel of Fulmen's. It is hidden, so that no linker merges two copies'.
/// Detours with different `Tag`s follow each other.
template <class Op, c10::DispatchKey key, class Tag = void, class Schema = typename Op::schema>
class Detour;

template <class Op, c10::DispatchKey key, class Tag, class Result, class... Arguments>
class __attribute__((visibility("hidden"))) Detour<Op, key, Tag, Result(Arguments...)> {
 public:
  template <Result (*kernel)(c10::DispatchKeySet, Arguments...)>
  static void install() {
    if (std::exchange(is_installed_, true)) return;
    earlier_ = find_kernel({Op::name, Op::overload_name}, key);
    add_kernel({Op::name, Op::overload_name}, key, torch::CppFunction(TORCH_FN(kernel)));
  }

  /// What the call would have done without the detour.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher wants the operator's own signature.
  static Result go_on(c10::DispatchKeySet keys, Arguments... arguments) {
    if (earlier_ == nullptr) return Op::redispatch(keys_after(key, keys), arguments...);
    return earlier_->kernel.template call<Result, Arguments...>(earlier_->op, keys, arguments...);
  }

 private:
  // NOLINTBEGIN(readability-identifier-naming)
  static inline bool is_installed_ = false;
  static inline const EarlierKernel* earlier_ = nullptr;
  // NOLINTEND(readability-identifier-naming)
};

/// Sees the operators that a function calls on this thread, but not those that they call in turn.
class OperatorObserver {
 public:
  using Values = c10::ArrayRef<const c10::IValue>;

  virtual ~OperatorObserver() = default;
  /// Before autocast has converted the arguments.
  virtual void before(const c10::FunctionSchema& schema, Values arguments) = 0;
  /// There are no results if the operator has thrown.
  virtual void after(Values results) = 0;
};

/// Whether its operator may write to an argument. Batch norm's schema does not tell of its statistics.
inline bool is_written(const c10::Argument& argument) {
  return (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
         argument.name() == "running_mean" || argument.name() == "running_var";
}

/// Visits the tensors of an operator's argument or result.
template <class Visit>
void for_each_tensor_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isTensorList()) return;
  for (const c10::IValue& item : value.toListRef()) for_each_tensor_in(item, visit);
}

/// An operator's name without its namespace.
inline std::string bare_name(const std::string& name) {
  return name.substr(name.rfind(':') + 1);
}

/// What tells a tensor's memory from that of others. Null if it has none.
inline const void* storage_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

/// Calls may nest. If the observer throws, the exception comes once `work` has ended.
void observe_operators(OperatorObserver& observer, const std::function<void()>& work);

/// A tensor without memory, which itself handles every operator that gets it as an argument.
class OpaqueTensor : public c10::TensorImpl {
 public:
  /// Throws if another library has taken its keys.
  OpaqueTensor(caffe2::TypeMeta type, at::Device device);

  /// Another copy of Fulmen may call this, so it must stay the first function that the class adds.
  virtual void run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const = 0;
};

bool is_opaque(const at::Tensor& tensor);

}  // namespace fulmen::detail
