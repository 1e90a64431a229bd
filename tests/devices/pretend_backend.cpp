// A backend library for two devices called "pretend", as a vendor would ship one. Their memory is the host's
// and their kernels are the CPU's, but like a GPU they refuse tensors that were left elsewhere, have a
// generator of their own, and run backward on threads of their own.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/autocast_mode.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/record_function.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

constexpr at::DeviceType pretend = at::kPrivateUse1;
thread_local c10::DeviceIndex current = 0;

struct Guard final : c10::impl::NoOpDeviceGuardImpl<pretend> {
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  at::Device getDevice() const override { return {pretend, current}; }
  void setDevice(at::Device device) const override { current = device.index(); }
  void uncheckedSetDevice(at::Device device) const noexcept override { current = device.index(); }
  at::Device exchangeDevice(at::Device device) const override {
    return {pretend, std::exchange(current, device.index())};
  }
  c10::Stream getStream(at::Device device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream getDefaultStream(at::Device device) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** /*event*/, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {}
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
};

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator(c10::detail::getNonDeterministicRandom());
  return generator;
}

struct Hooks final : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex /*index*/) const override {
    return device_generator();
  }
};

struct Memory final : at::Allocator {
  at::DataPtr allocate(std::size_t size) override {
    void* data = c10::alloc_cpu(size);
    return {data, data, c10::free_cpu, {pretend, current}};
  }
  void copy_data(void* to, const void* from, std::size_t size) const override {
    default_copy_data(to, from, size);
  }
} memory;

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                         std::optional<at::Layout> /*layout*/, std::optional<at::Device> device,
                         std::optional<bool> /*pinned*/) {
  const c10::OptionalDeviceGuard on(device);
  return at::detail::empty_strided_generic(
      size, stride, &memory, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(type));
}

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout> layout,
                 std::optional<at::Device> device, std::optional<bool> pinned,
                 std::optional<at::MemoryFormat> format) {
  return empty_strided(size, at::empty(size, at::kMeta, format).strides(), type, layout, device, pinned);
}

at::Tensor on_host(const at::Tensor& tensor) {
  return tensor.is_cpu() ? tensor
                         : at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  on_host(to).copy_(on_host(from));
  return to;
}

at::Tensor copy_and_resize(const at::Tensor& from, const at::Tensor& to) {
  if (to.sizes() != from.sizes()) {
    to.unsafeGetTensorImpl()->shallow_copy_from(at::empty_like(from, to.options()).getIntrusivePtr());
  }
  return copy_from(from, to, false);
}

void expect_one_device(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  if (op.schema().name().starts_with("aten::index") && op.schema().name() != "aten::index_select") return;
  std::set<std::string> devices;
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    argument.visit([&](const c10::IValue& part) {
      if (!part.isTensor() || !part.toTensor().defined()) return false;
      if (!part.toTensor().is_cpu() || part.toTensor().dim() > 0) {
        devices.insert(part.toTensor().device().str());
      }
      return false;
    });
  }
  TORCH_CHECK(devices.size() <= 1, op.schema().name(), " got tensors on ", *devices.begin(), " and ",
              *devices.rbegin());
}

void swap_generators() {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  const at::Tensor state = host.get_state();
  host.set_state(device_generator().get_state());
  device_generator().set_state(state);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  expect_one_device(op, *stack);
  const at::DisableRecordFunctionGuard unseen;  // Its copies are no waits of the caller's.
  const bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  at::native::cpu_fallback(op, stack);
  if (draws) swap_generators();
}

bool can_swap_data(const at::Tensor& /*tensor*/, const at::Tensor& /*data*/) {
  return true;
}

}  // namespace

// NOLINTBEGIN(*-static-initialization, *-use-anonymous-namespace): this is how LibTorch takes a backend.
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  c10::register_privateuse1_backend("pretend");
  c10::SetAllocator(pretend, &memory);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_and_resize);
  library.impl("_has_compatible_shallow_copy_type", can_swap_data);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  KERNEL_PRIVATEUSEONE(addmm, lower_precision_fp)
  KERNEL_PRIVATEUSEONE(mse_loss, fp32)
}
// NOLINTEND(*-static-initialization, *-use-anonymous-namespace)
