#include <atomic>
#include <chrono>
#include <dlfcn.h>
#include <fstream>
#include <iomanip>
#include <sys/resource.h>
#include <unistd.h>

#include <ATen/Context.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <fulmen/core/messages.h>
#include <fulmen/devices/accelerator.h>

#include "base/core/text.h"
#include "compute/devices/nccl.h"
#include "compute/devices/streamed_accelerator.h"
#include "compute/runtimes/gaudi.h"
#include "compute/runtimes/shared_library.h"
#include "compute/runtimes/torch_tpu.h"
#include "compute/runtimes/tpu.h"

namespace fulmen {
namespace {

class Cpu final : public Accelerator {
 public:
  Cpu() : Accelerator(at::kCPU) {}

  int auto_device_count() const override { return 1; }
  at::Device select_device(int /*index*/) override { return at::kCPU; }

  Metrics device_stats(const at::Device& /*device*/) override {
    double pages = 0;
    double resident_pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> resident_pages;
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    const Times now;
    const Times before = std::exchange(last_, now);
    const double busy = static_cast<double>(now.cpu - before.cpu) / CLOCKS_PER_SEC;
    return {{"cpu_percent", 100 * busy / std::chrono::duration<double>(now.wall - before.wall).count()},
            {"memory_mb", resident_pages * static_cast<double>(sysconf(_SC_PAGESIZE)) / 1e6},
            {"peak_memory_mb", static_cast<double>(usage.ru_maxrss) * 1024 / 1e6}};
  }

 private:
  struct Times {
    std::clock_t cpu = std::clock();
    std::chrono::steady_clock::time_point wall = std::chrono::steady_clock::now();
  } last_;
};

bool libtorch_ships_cuda() {
  Dl_info library{};
  std::error_code ignored;
  return dladdr(reinterpret_cast<void*>(&at::globalContext), &library) != 0 &&
         std::filesystem::exists(
             std::filesystem::path(library.dli_fname).replace_filename("libtorch_cuda.so"), ignored);
}

class Cuda final : public detail::StreamedAccelerator {
 public:
  Cuda() : StreamedAccelerator(at::kCUDA) {}

  std::optional<std::string> why_unavailable() const override {
    if (auto_device_count() > 0) return std::nullopt;
    if (detail::SharedLibrary::loaded("libtorch_cuda.so")) {
      return "CUDA finds no device; check nvidia-smi and CUDA_VISIBLE_DEVICES";
    }
    if (libtorch_ships_cuda()) {
      return "the linker dropped libtorch_cuda.so from this program; link with -Wl,--no-as-needed";
    }
    return "this LibTorch is built for the CPU only; build against a CUDA one";
  }

  c10::intrusive_ptr<c10d::Backend> collective_backend(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                       int world_size) override {
    return detail::make_nccl(store, rank, world_size);
  }

  /// From the driver, as LibTorch's headers for it need CUDA's. The call's first version gives the partitions
  /// of one GPU the same id, and NCCL takes those for one device too.
  std::optional<std::string> device_id(const at::Device& device) override {
    static void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
    if (driver == nullptr) return std::nullopt;
    auto* const get_device = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
    auto* const get_uuid = reinterpret_cast<int (*)(void*, int)>(dlsym(driver, "cuDeviceGetUuid"));
    int handle = 0;
    std::string uuid(16, '\0');
    const bool is_known =
        get_uuid != nullptr && get_device(&handle, device.index()) == 0 && get_uuid(uuid.data(), handle) == 0;
    return is_known ? std::optional(uuid) : std::nullopt;
  }
};

/// A backend that the program has loaded for TPUs comes before TorchTPU.
std::shared_ptr<Accelerator> any_tpu() {
  if (c10::impl::hasDeviceGuardImpl(at::kXLA)) return std::make_shared<Accelerator>(at::kXLA);
  const bool is_named = c10::get_privateuse1_backend() == "tpu" && !detail::torch_tpu::is_loaded();
  return is_named ? std::make_shared<Accelerator>(at::kPrivateUse1) : detail::make_tpu();
}

std::shared_ptr<Accelerator> built_in(std::string_view name) {
  if (name == "cpu") return std::make_shared<Cpu>();
  if (name == "cuda" || name == "gpu") return std::make_shared<Cuda>();
  if (name == "tpu" || name == "xla") return any_tpu();
  if (name == "hpu") return detail::make_gaudi();
  if (name == "mps") return std::make_shared<Accelerator>(at::kMPS);
  if (name == "xpu") return std::make_shared<Accelerator>(at::kXPU);
  if (name == c10::get_privateuse1_backend()) return std::make_shared<Accelerator>(at::kPrivateUse1);
  return nullptr;
}

std::shared_ptr<Accelerator> best_available() {
  static std::atomic<bool> has_warned = false;
  const std::string loaded = c10::get_privateuse1_backend();
  for (const char* name : {loaded.c_str(), "tpu", "hpu", "cuda", "xpu", "mps"}) {
    std::shared_ptr<Accelerator> accelerator = built_in(name);
    if (accelerator->auto_device_count() == 0) continue;
    const std::optional<std::string> why = accelerator->why_unavailable();
    if (!why) return accelerator;
    if (!has_warned.exchange(true))
      rank_zero_warn(detail::concat("this machine's ", name, " goes unused: ", *why));
  }
  return built_in("cpu");
}

}  // namespace

AcceleratorChoice::AcceleratorChoice(std::string name) : name_(detail::lower_case(std::move(name))) {
  detail::OptionCheck("Trainer").that(
      name_ == "auto" || built_in(name_), "accelerator", std::quoted(name_),
      "auto, cpu, cuda, mps, xpu, tpu, hpu, or the name of a backend that load_backend has loaded");
}

std::shared_ptr<Accelerator> AcceleratorChoice::resolve() const {
  if (name_ == "auto") return best_available();
  std::shared_ptr<Accelerator> accelerator = own_ ? own_ : built_in(name_);
  const std::optional<std::string> why =
      accelerator ? accelerator->why_unavailable() : "it is a null pointer";
  if (why) throw Error("Trainer: the accelerator ", std::quoted(name_), " is unavailable: ", *why);
  return accelerator;
}

}  // namespace fulmen
