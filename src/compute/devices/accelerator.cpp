#include <dlfcn.h>

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <fulmen/devices/accelerator.h>

#include "base/core/random.h"

namespace fulmen {

std::optional<std::string> Accelerator::why_unavailable() const {
  const std::string name = c10::DeviceTypeName(type());
  if (!c10::impl::hasDeviceGuardImpl(type())) {
    return detail::concat("this LibTorch has no ", name,
                          " backend; use a build that has, or fulmen::load_backend");
  }
  if (auto_device_count() == 0) return detail::concat("the ", name, " backend finds no device");
  return std::nullopt;
}

int Accelerator::auto_device_count() const {
  return c10::impl::hasDeviceGuardImpl(type()) ? c10::impl::getDeviceGuardImpl(type())->deviceCount() : 0;
}

at::Device Accelerator::select_device(int index) {
  const at::Device device(type(), static_cast<c10::DeviceIndex>(index));
  c10::impl::getDeviceGuardImpl(type())->setDevice(device);
  return device;
}

at::Tensor Accelerator::transfer(const at::Tensor& tensor, const at::Device& device) {
  return tensor.to(device);
}

c10::intrusive_ptr<c10d::Backend> Accelerator::collective_backend(
    const c10::intrusive_ptr<c10d::Store>& /*store*/, int /*rank*/, int /*world_size*/) {
  return nullptr;
}

std::optional<at::Generator> Accelerator::generator(const at::Device& device) {
  return device.is_cpu() ? std::nullopt : detail::default_generator(device);
}

Metrics Accelerator::device_stats(const at::Device& device) {
  if (!device.is_cuda() && !device.is_xpu() && !device.is_privateuseone()) return {};
  auto* const allocator = dynamic_cast<c10::DeviceAllocator*>(c10::GetAllocator(device.type()));
  if (allocator == nullptr) return {};
  const auto stats = allocator->getDeviceStats(device.index());
  const auto megabytes = [](std::int64_t bytes) { return static_cast<double>(bytes) / 1e6; };
  return {{"allocated_mb", megabytes(stats.allocated_bytes[0].current)},
          {"peak_allocated_mb", megabytes(stats.allocated_bytes[0].peak)},
          {"reserved_mb", megabytes(stats.reserved_bytes[0].current)}};
}

void load_backend(const std::filesystem::path& library) {
  if (dlopen(library.c_str(), RTLD_NOW | RTLD_GLOBAL) == nullptr) {
    throw Error("cannot load the backend ", library, ": ", dlerror());
  }
}

}  // namespace fulmen
