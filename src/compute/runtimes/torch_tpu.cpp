#include "compute/runtimes/torch_tpu.h"

#include <dlfcn.h>
#include <iomanip>

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <torch/version.h>

#include "base/core/environment.h"
#include "base/core/files.h"
#include "base/core/warning_filter.h"
#include "compute/runtimes/python_packages.h"
#include "compute/runtimes/shared_library.h"
#include "compute/runtimes/tpu_gaps.h"

namespace fulmen::detail::torch_tpu {
namespace {

namespace fs = std::filesystem;

// What follows holds for this version alone. Before you raise it, compare each signature and layout with
// TorchTPU's source.
constexpr std::string_view known_version = "0.2.0";
constexpr const char* install = "install it with `pip install torch-tpu==0.2.0`";

/// TorchTPU has a library for each minor release of LibTorch.
fs::path library_in_package() {
  const std::string release = concat(TORCH_VERSION_MAJOR, '_', TORCH_VERSION_MINOR, "_0");
  return concat("csrc/common/glue_", release, "/libpywrap_", release, "_common.so");
}

std::optional<fs::path> loaded_library() {
  return SharedLibrary::loaded(library_in_package().filename());
}

enum class EagerMode : int { defer_all = 3 };  // NOLINT(performance-enum-size)
/// On a TPU, these take three and six passes in bfloat16. TorchTPU's default takes one.
enum class Products : int { high = 1, highest = 2 };  // NOLINT(performance-enum-size)

/// Gives a type a destructor, so that it is returned through memory, as TorchTPU's own types are.
struct InMemory {
  ~InMemory() {}  // NOLINT(modernize-use-equals-default)
};
/// absl::Status, and with the number absl::StatusOr<int>.
struct Status : InMemory {
  static constexpr std::uintptr_t ok = 1;
  std::uintptr_t code;
  int number;
};
/// tsl::Future, with room to spare.
struct Future : InMemory {
  std::array<void*, 8> words;
};
/// absl::Span.
struct Span {
  const void* data = nullptr;
  std::size_t size = 0;
};
struct Runtime;
struct Cache;

/// Making one checks that the library has every symbol.
struct Functions {
  SharedLibrary library;

  template <class Signature>
  Signature* find(const char* symbol) const {
    return library.function<Signature>(symbol);
  }

  // clang-format off
  Status (*add_hooks)() = find<Status()>("_ZN9torch_tpu11AddTpuHooksEv");
  void (*add_allocator)() = find<void()>("_ZN9torch_tpu20RegisterTpuAllocatorEv");
  void (*set_libtpu_version)(std::string_view) = find<void(std::string_view)>("_ZN9torch_tpu16SetLibtpuVersionESt17basic_string_viewIcSt11char_traitsIcEE");
  void (*set_log_level)(int) = find<void(int)>("_ZN4absl12lts_2026052614SetMinLogLevelENS0_18LogSeverityAtLeastE");
  std::string (*status_text)(std::uintptr_t, int) = find<std::string(std::uintptr_t, int)>("_ZN4absl12lts_202605266Status12ToStringSlowB5cxx11EmNS0_18StatusToStringModeE");

  Runtime* (*runtime)() = find<Runtime*()>("_ZN9torch_tpu11PjrtBackend11GetInstanceEv");
  Status (*start)(Runtime*) = find<Status(Runtime*)>("_ZN9torch_tpu11PjrtBackend17EnsureInitializedEv");
  bool (*has_started)(Runtime*) = find<bool(Runtime*)>("_ZNK9torch_tpu11PjrtBackend13IsInitializedEv");
  Status (*ranks)(Runtime*) = find<Status(Runtime*)>("_ZN9torch_tpu11PjrtBackend20GetGlobalDeviceCountEv");

  EagerMode (*mode)() = find<EagerMode()>("_ZN9torch_tpu12GetEagerModeEv");
  void (*set_mode)(EagerMode) = find<void(EagerMode)>("_ZN9torch_tpu12SetEagerModeENS_9EagerModeE");
  Products (*products)() = find<Products()>("_ZN9torch_tpu20PyGetGlobalPrecisionEv");
  void (*set_products)(Products) = find<void(Products)>("_ZN9torch_tpu20PySetGlobalPrecisionEN4mlir9stablehlo9PrecisionE");
  Future (*materialize)(int reason, int splits, Span) = find<Future(int, int, Span)>("_ZN9torch_tpu24MaterializeCurrentStreamENS_21MaterializationReasonENS_19MaterializationModeEN4absl12lts_202605264SpanIKSt10shared_ptrINS_16DeviceBufferListEEEE");
  void (*drop_future)(Future*) = find<void(Future*)>("_ZN3tsl8internal10FutureBaseIN4absl12lts_202605268StatusOrISt10shared_ptrIN9torch_tpu13EventSnapshotEEEELb0EED2Ev");

  Cache* (*cache)() = find<Cache*()>("_ZN9torch_tpu16CompilationCache11GetInstanceEv");
  std::int64_t (*requests)(Cache*) = find<std::int64_t(Cache*)>("_ZNK9torch_tpu16CompilationCache16GetCacheRequestsEv");
  std::int64_t (*misses)(Cache*) = find<std::int64_t(Cache*)>("_ZNK9torch_tpu16CompilationCache14GetCacheMissesEv");

  void (*enter_lockstep)() = find<void()>("_ZN9torch_tpu19EnterSpmdSafeRegionEv");
  void (*leave_lockstep)() = find<void()>("_ZN9torch_tpu18ExitSpmdSafeRegionEv");
  using MakeGroup = void(void*, c10::intrusive_ptr<c10d::Store>, int, int);
  MakeGroup* make_group = find<MakeGroup>("_ZN9torch_tpu15ProcessGroupTpuC1EN3c1013intrusive_ptrIN4c10d5StoreENS1_6detail34intrusive_target_default_null_typeIS4_EEEEii");
  // clang-format on
};

std::optional<fs::path> package_folder() {
  const std::optional<fs::path> library = loaded_library();
  return library ? library->parent_path().parent_path().parent_path().parent_path()
                 : find_package("torch_tpu");
}

/// Call it only once the library is in the process.
const Functions& functions() {
  static const Functions all{
      .library = SharedLibrary(*package_folder() / library_in_package(), RTLD_NOW | RTLD_NOLOAD, install)};
  return all;
}

void expect_ok(const Status& status, std::string_view action) {
  if (status.code != Status::ok)
    throw Error("TorchTPU cannot ", action, ": ", functions().status_text(status.code, 0));
}

std::optional<fs::path> libtpu_file() {
  if (const std::optional<std::string> named = variable("TPU_LIBRARY_PATH")) return *named;
  const std::optional<fs::path> package = find_package("libtpu");
  return package ? std::optional(*package / "libtpu.so") : std::nullopt;
}

/// Gives the process a libtorch_python.so that needs no Python. Only libraries that name it see its symbols.
void load_stand_in_for_python() {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays)
  static constexpr unsigned char bytes[] = {
#include "torch_python.inc"
  };
  Descriptor file =
      file_in_memory("libtorch_python.so", {reinterpret_cast<const char*>(bytes), sizeof bytes});
  // It stays open, as the loader would take a later file with this number for the same library.
  const SharedLibrary stand_in(concat("/proc/self/fd/", file.release()), RTLD_NOW,
                               "TorchTPU needs a mounted /proc");
}

void load_without_python() {
  const fs::path libtpu = *libtpu_file();
  // TorchTPU would abort.
  SharedLibrary(libtpu, RTLD_LAZY, "install libtpu again, or correct TPU_LIBRARY_PATH")
      .function<void()>("GetPjrtApi");
  load_stand_in_for_python();
  const ScopedVariable plugin("TPU_LIBRARY_PATH", libtpu);
  // It has a protobuf of its own, which must not meet LibTorch's.
  const SharedLibrary kernels(*package_folder() / library_in_package(), RTLD_NOW | RTLD_DEEPBIND, install);

  const Functions& call = functions();
  call.set_log_level(/*errors=*/2);  // The rest is advice on ways that Fulmen does not use it.
  c10::register_privateuse1_backend("tpu");
  expect_ok(call.add_hooks(), "join LibTorch");
  call.add_allocator();
  if (const std::string version = version_of_package(libtpu.parent_path()); version != "unknown")
    call.set_libtpu_version(version);
}

class Recording {
 public:
  explicit Recording(Products products) {
    // TorchTPU's public mode for this also cuts the program at every fourth random operator.
    call_.set_mode(EagerMode::defer_all);
    call_.set_products(products);
  }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    call_.set_mode(outer_mode_);
    call_.set_products(outer_products_);
  }

 private:
  const Functions& call_ = functions();
  EagerMode outer_mode_ = call_.mode();
  Products outer_products_ = call_.products();
  /// It would advise a setting that Fulmen overrides.
  WarningFilter precision_{"precision as requested"};
};

}  // namespace

bool is_loaded() {
  return c10::get_privateuse1_backend() == "tpu" && loaded_library();
}

std::optional<std::string> why_unavailable() {
  const std::optional<fs::path> package = package_folder();
  if (!package) return concat("TorchTPU is not installed; ", install, ". ", where_packages_go);
  if (const std::string version = version_of_package(*package); version != known_version) {
    return concat("the TorchTPU in ", *package, " has the version ", version, ", and Fulmen needs ",
                  known_version, "; ", install);
  }
  if (!fs::exists(*package / library_in_package())) {
    return concat("the TorchTPU in ", *package, " has no library for LibTorch ", TORCH_VERSION,
                  "; build Fulmen against PyTorch 2.11 to 2.15");
  }
  if (is_loaded()) return std::nullopt;
  if (is_within_pytorch()) {
    return "`import torch` has not set torch_tpu up; install it for this Python, and leave "
           "TORCH_DEVICE_BACKEND_AUTOLOAD unset";
  }
  if (c10::is_privateuse1_backend_registered()) {
    return concat("TorchTPU needs LibTorch's spare device type, which the backend ",
                  std::quoted(c10::get_privateuse1_backend()), " has taken; load only one of them");
  }
  const std::optional<fs::path> libtpu = libtpu_file();
  if (!libtpu) {
    return concat("libtpu is not installed; install it with `pip install libtpu`, or set TPU_LIBRARY_PATH. ",
                  where_packages_go);
  }
  if (std::error_code unreadable; !fs::is_regular_file(*libtpu, unreadable))
    return concat("there is no file ", *libtpu, "; install libtpu again, or correct TPU_LIBRARY_PATH");
  return std::nullopt;
}

void load() {
  [[maybe_unused]] static const bool is_done = [] {
    if (const std::optional<std::string> why = why_unavailable()) throw Error(*why);
    if (!is_loaded()) load_without_python();
    functions();
    fill_tpu_gaps();
    return true;
  }();
}

void start() {
  const WarningFilter quietly("environment variable is an experimental feature");
  expect_ok(functions().start(functions().runtime()), "start the TPU");
}

int started_ranks() {
  if (!is_loaded() || !functions().has_started(functions().runtime())) return 0;
  const Status ranks = functions().ranks(functions().runtime());
  expect_ok(ranks, "count its processes");
  return ranks.number;
}

std::shared_ptr<void> record_operators(bool rounds_products) {
  return std::make_shared<Recording>(rounds_products ? Products::high : Products::highest);
}

c10::Event run_recorded() {
  Future queued = functions().materialize(/*reason=*/0, /*splits=*/0, {});
  functions().drop_future(&queued);  // A failure comes with the program's results.
  c10::Event done(device().type());
  done.record(c10::impl::VirtualGuardImpl(device().type()).getStream(device()));
  return done;
}

void run_in_lockstep(const std::function<void()>& work) {
  run_recorded();
  functions().enter_lockstep();  // Or each collective would be a program.
  const auto leave = c10::make_scope_exit(functions().leave_lockstep);
  work();
  run_recorded();
}

bool have_one_buffer(const at::Tensor& one, const at::Tensor& other) {
  // A storage holds a DeviceBufferRef, which begins with a pointer to the buffer.
  const auto buffer_of = [](const at::Tensor& tensor) {
    const void* const reference = tensor.has_storage() ? tensor.storage().data_ptr().get_context() : nullptr;
    return reference != nullptr ? *static_cast<const void* const*>(reference) : nullptr;
  };
  return has(one.device()) && buffer_of(one) != nullptr && buffer_of(one) == buffer_of(other);
}

Counts counts() {
  Cache* const cache = functions().cache();
  return {.programs = functions().requests(cache), .compiles = functions().misses(cache)};
}

std::shared_ptr<c10d::Backend> make_process_group(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                  int world_size) {
  // Its class is a c10d::Backend of a few hundred bytes.
  const auto memory = std::make_shared<std::array<std::max_align_t, 256>>();
  functions().make_group(memory.get(), store, rank, world_size);
  return {reinterpret_cast<c10d::Backend*>(memory.get()),
          [memory](c10d::Backend* group) { std::destroy_at(group); }};
}

}  // namespace fulmen::detail::torch_tpu
