#include "compute/device_checks/rigs.h"

#include <atomic>
#include <dlfcn.h>

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "compute/devices/streamed_accelerator.h"

namespace fulmen::testing {
namespace {

std::atomic<int> waits = 0;

/// It moves batches with the code that CUDA uses.
struct Pretend : detail::StreamedAccelerator {
  Pretend() : StreamedAccelerator(at::kPrivateUse1) {}

  std::optional<std::string> device_id(const at::Device& device) override { return device.str(); }
  c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) override {
    using Make = void(const c10::intrusive_ptr<c10d::Store>&, int, int, c10::intrusive_ptr<c10d::Backend>&);
    c10::intrusive_ptr<c10d::Backend> backend;
    reinterpret_cast<Make*>(dlsym(RTLD_DEFAULT, "pretend_collectives"))(store, rank, world_size, backend);
    return backend;
  }
};

/// As a launcher's ranks find a machine with one device.
struct SharedDevice : detail::StreamedAccelerator {
  explicit SharedDevice(const std::string& name)
      : StreamedAccelerator(at::Device(name).type()), real(rig_for(name)) {}

  int auto_device_count() const override { return 8; }
  at::Device select_device(int /*index*/) override { return Accelerator::select_device(0); }
  std::optional<std::string> device_id(const at::Device& device) override {
    return real.resolve()->device_id(device);
  }
  c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) override {
    return real.resolve()->collective_backend(store, rank, world_size);
  }

  AcceleratorChoice real;
};

std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  const auto on_device = [&](std::size_t i) { return !call.inputs()[i].toTensor().is_cpu(); };
  if (name == "aten::copy_") {
    waits += on_device(0) != on_device(1) && !call.inputs()[2].toBool() ? 1 : 0;
  } else if (name == "aten::_local_scalar_dense" || name == "aten::nonzero" || name == "aten::equal" ||
             name == "aten::bincount" || name == "aten::masked_select") {
    waits += on_device(0) ? 1 : 0;
  }
  return nullptr;
}

}  // namespace

void load_pretend_backend() {
  load_backend(PRETEND_BACKEND);
}

std::string backend_of(const std::string& name) {
  return name == "pretend" ? PRETEND_BACKEND : "";
}

AcceleratorChoice rig_for(const std::string& name) {
  return name == "pretend" ? AcceleratorChoice(std::make_shared<Pretend>()) : AcceleratorChoice(name);
}

at::Device first_device(const std::string& name) {
  return rig_for(name).resolve()->select_device(0);
}

bool offers(const std::string& name, Precision precision) {
  return name != "tpu" || (precision != Precision::fp64 && precision != Precision::fp16_mixed);
}

AcceleratorChoice shared_device(const std::string& name) {
  return std::make_shared<SharedDevice>(name);
}

void count_waits() {
  at::addGlobalCallback(
      at::RecordFunctionCallback(observe).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}

int waits_so_far() {
  return waits;
}

}  // namespace fulmen::testing
