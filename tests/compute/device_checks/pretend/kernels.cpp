// The operators of the pretend device. Like a GPU's, they refuse tensors that were left elsewhere, draw from
// a generator of their own, and return before they have run.
#include <set>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include "memory.h"
#include "streams.h"

namespace pretend {
namespace {

using torch::jit::Stack;

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  return generator;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return device_generator();
  }
  bool isPinnedPtr(const void* memory) const override { return is_pinned(memory); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator(); }
};

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(size, stride, &device_allocator(),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           c10::dtype_or_default(type));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout> layout,
                 std::optional<at::Device> device, std::optional<bool> pinned,
                 std::optional<at::MemoryFormat> format) {
  return empty_strided(size, at::empty(size, at::kMeta, format).strides(), type, layout, device, pinned);
}

const at::Tensor& resize_in_place(const at::Tensor& tensor, at::IntArrayRef size,
                                  std::optional<at::MemoryFormat> format) {
  const c10::DeviceGuard on(tensor.device());
  const auto bytes = static_cast<std::int64_t>(tensor.storage().nbytes());
  const bool keeps_values =
      bytes > 0 && bytes < (c10::multiply_integers(size) + tensor.storage_offset()) * tensor.element_size();
  if (keeps_values) Marker(current_stream(tensor.device())).wait();  // The host copies them.
  return at::native::resize_(tensor, size, format);
}

/// The host waits unless the copy is `non_blocking`. Even then, only pinned memory is read or written late.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const at::DisableRecordFunctionGuard unseen;
  // As TorchTPU does, it looks at the gradient of what it brings to the host.
  if (to.is_cpu() && from.is_leaf() && from.grad().defined() && !from.grad().is_sparse())
    from.grad().storage();
  const c10::Stream stream = current_stream((to.is_cpu() ? from : to).device());
  if (!from.is_cpu()) Marker(current_stream(from.device())).block(stream);
  const at::Tensor source =
      from.is_cpu() && !from.is_pinned() ? from.detach().clone() : on_host(from).variable_data();
  enqueue(stream, [source = source.expand(to.sizes()), target = on_host(to).variable_data()] {
    const auto alive = hold_off_exit();
    const c10::InferenceMode whatever_they_are;
    target.copy_(source);
  });
  if (!from.is_cpu() && !to.is_cpu()) {
    Marker(stream).block(current_stream(from.device()));
  } else if (!non_blocking || (to.is_cpu() && !to.is_pinned())) {
    Marker(stream).wait();
  }
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes())
    to.unsafeGetTensorImpl()->shallow_copy_from(at::empty_like(from, to.options()).getIntrusivePtr());
  return copy_from(from, to, false);
}

using ChangeTensor = std::function<at::Tensor(const at::Tensor&)>;

c10::IValue with_tensors(const c10::IValue& value, const ChangeTensor& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (value.isDevice()) return at::Device(at::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (std::size_t i = 0; i < list.size(); ++i) list.set(i, with_tensors(list.get(i), change));
  return list;
}

Stack each_with(c10::ArrayRef<c10::IValue> values, const ChangeTensor& change) {
  Stack changed;
  for (const c10::IValue& value : values) changed.push_back(with_tensors(value, change));
  return changed;
}

std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  each_with(values, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

at::Device device_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  const bool takes_host_indices = name.starts_with("aten::_index_put") ||
                                  (name.starts_with("aten::index") && name != "aten::index_select");
  std::set<std::string> devices;
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    if (!tensor.is_cpu() || (tensor.dim() > 0 && !takes_host_indices)) devices.insert(tensor.device().str());
  }
  TORCH_CHECK(devices.size() <= 1, name, " got tensors on ", *devices.begin(), " and ", *devices.rbegin());
  return devices.empty() ? current_device() : at::Device(*devices.begin());
}

void run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } deaf;  // To those of kernels that resize their output.
  const c10::WarningUtils::WarningHandlerGuard quietly(&deaf);
  const Stack kept =
      stack;  // NOLINT(performance-*): LibTorch 2.11 drops `out` arguments before it returns them.
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

/// Whether the shapes of the results follow from those of the arguments, and all draws come from an argument.
bool can_queue(const c10::OperatorHandle& op) {
  const auto is_tensor = [](const c10::Argument& result) {
    const bool is_view = result.alias_info() != nullptr && !result.alias_info()->isWrite();
    return !is_view &&
           (*result.type() == *c10::TensorType::get() || *result.type() == *c10::ListType::ofTensors());
  };
  return !op.hasTag(at::Tag::dynamic_output_shape) && !op.hasTag(at::Tag::inplace_view) &&
         std::ranges::all_of(op.schema().returns(), is_tensor) &&
         (!op.hasTag(at::Tag::nondeterministic_seeded) || op.schema().argumentIndexWithName("generator"));
}

/// Runs the operator on zeros, to learn the shapes of its results, and queues the real call. Returns false if
/// zeros do not do.
bool try_to_queue(const c10::OperatorHandle& op, const at::Device& device, Stack& stack) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  const auto of_host = [](const at::Tensor& tensor) {
    return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.detach().clone();
  };
  Stack trial = each_with(arguments, [&](const at::Tensor& tensor) {
    return tensor.is_cpu() ? of_host(tensor) : at::zeros_like(on_host(tensor));
  });
  const std::vector<at::Tensor> given = tensors_in(arguments);
  const std::vector<at::Tensor> stand_ins = tensors_in(trial);
  const std::optional<int> draws = op.schema().argumentIndexWithName("generator");
  c10::IValue generator;
  if (draws) {  // The trial moves the generator on, and the real call gets a copy from before that.
    if (trial[*draws].isNone()) trial[*draws] = device_generator();
    generator = trial[*draws].toGenerator().clone();
  }
  try {
    run_on_cpu(op, trial);
  } catch (const std::exception&) {
    return false;
  }

  for (std::size_t i = 0; i < given.size(); ++i) {
    if (given[i].sizes() != stand_ins[i].sizes())
      resize_in_place(given[i], stand_ins[i].sizes(), std::nullopt);
  }
  const Stack results = each_with(trial, [&](const at::Tensor& result) {
    const auto same =
        std::ranges::find_if(stand_ins, [&](const at::Tensor& tensor) { return tensor.is_same(result); });
    return same != stand_ins.end() ? given[same - stand_ins.begin()]
                                   : at::empty_like(result, result.options().device(device));
  });
  Stack real = each_with(arguments, [&](const at::Tensor& tensor) {
    return tensor.is_cpu() ? of_host(tensor) : on_host(tensor);
  });
  if (draws) real[*draws] = generator;
  enqueue(current_stream(device), [op, real, targets = tensors_in(each_with(results, on_host))]() mutable {
    const auto alive = hold_off_exit();
    const c10::InferenceMode whatever_they_are;
    run_on_cpu(op, real);
    for (std::size_t i = 0; const at::Tensor& result : tensors_in(real)) {
      if (const at::Tensor& target = targets.at(i++); target.data_ptr() != result.data_ptr())
        target.copy_(result);
    }
  });
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = host.get_state();
  host.set_state(device_generator().get_state());
  device_generator().set_state(state);
}

void run_operator(const c10::OperatorHandle& op, Stack* stack) {
  const at::Device device = device_of(op, torch::jit::last(*stack, op.schema().arguments().size()));
  const at::DisableRecordFunctionGuard unseen;  // Its copies are no waits of the caller's.
  if (can_queue(op) && try_to_queue(op, device, *stack)) return;
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  at::native::cpu_fallback(op, stack);
  if (draws) swap_generators();
}

/// Like cuDNN's, it has no backward pass in evaluation mode, and its dropout has a state of its own.
std::tuple<at::Tensor, at::Tensor> recurrent(const at::Tensor& input, const at::Tensor& state,
                                             at::TensorList weights, bool has_biases, std::int64_t layers,
                                             double dropout, bool train, bool bidirectional,
                                             bool batch_first) {
  TORCH_CHECK(train || !at::GradMode::is_enabled(), "a recurrent layer has gradients in training mode only");
  static at::Generator hidden = at::detail::createCPUGenerator(0);
  std::swap(device_generator(), hidden);
  auto results = at::native::rnn_tanh(input, state, weights, has_biases, layers, dropout, train,
                                      bidirectional, batch_first);
  std::swap(device_generator(), hidden);
  return results;
}

bool can_swap_data(const at::Tensor& /*tensor*/, const at::Tensor& /*data*/) {
  return true;
}

void keep_for(at::Tensor& tensor, c10::Stream stream) {
  record_stream(tensor, stream);
}

}  // namespace

// NOLINTBEGIN(*-static-initialization, *-use-anonymous-namespace): this is how LibTorch takes a backend.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  unsetenv("LD_PRELOAD");  // A sanitizer starts a program to name its frames, which cannot load this.
  c10::register_privateuse1_backend("pretend");
  c10::SetAllocator(device_type, &device_allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_in_place);
  library.impl("record_stream", keep_for);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("native_dropout", at::native::native_dropout_cpu);  // It is made of other operators.
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("rnn_tanh.input", recurrent);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_operator>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  using namespace at;  // NOLINT(google-build-using-namespace): the macros need it.
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(linear, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
// NOLINTEND(*-static-initialization, *-use-anonymous-namespace)

}  // namespace pretend
