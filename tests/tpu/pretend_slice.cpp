// A PJRT plugin that makes XLA's CPU runtime pose as one chip of a slice, for `scripts/tpu-env --slice`.
//
// It meets the other processes as libtpu would, by the variables that TorchTPU sets. Each process has a CPU
// device for every chip, and shows only its own. For a program that holds a collective, the processes swap
// their inputs, and each runs the program on all of its devices.
//
// It has a slice's bad habits too: it waits for ever for a process that has died. And where chips would hang
// because their programs differ, it aborts.
#include <algorithm>
#include <array>
#include <bit>
#include <dlfcn.h>
#include <iostream>
#include <mutex>
#include <pjrt_c_api.h>
#include <thread>
#include <unistd.h>
#include <unordered_map>

#include <ATen/Context.h>
#include <c10/util/StringUtil.h>

#include "base/core/environment.h"
#include "distributed/transport/sockets.h"

namespace fulmen::testing {
namespace {

using namespace std::chrono_literals;
using detail::Descriptor;
using detail::raw_variable;

[[noreturn]] void give_up(std::string_view why) {
  std::cerr << "pretend slice: " << why << '\n';
  std::abort();
}

const PJRT_Api& cpu() {
  static const PJRT_Api* const api = [] {
    void* const plugin = dlopen(raw_variable("FULMEN_XLA_CPU").c_str(), RTLD_NOW | RTLD_DEEPBIND);
    if (plugin == nullptr) give_up(dlerror());
    return reinterpret_cast<const PJRT_Api* (*)()>(dlsym(plugin, "GetPjrtApi"))();
  }();
  return *api;
}

/// Calls the CPU's runtime, and returns the arguments, which then have the results.
template <class Arguments>
Arguments call(PJRT_Error* (*function)(Arguments*), std::type_identity_t<Arguments> arguments) {
  arguments.struct_size = sizeof arguments;
  if (function(&arguments) != nullptr) give_up("the CPU's runtime has refused a call");
  return arguments;
}

void await(PJRT_Event* event) {
  call(cpu().PJRT_Event_Await, {.event = event});
  call(cpu().PJRT_Event_Destroy, {.event = event});
}

/// The processes of the slice, each with a connection to every other.
class Peers {
 public:
  Peers() {
    const std::string listed = raw_variable("TPU_PROCESS_ADDRESSES");
    const std::vector<std::string_view> addresses = c10::split(listed, ',');
    links_.resize(std::max<std::size_t>(addresses.size(), 1));
    if (size() == 1) return;
    rank_ = std::stoi(raw_variable("CLOUD_TPU_TASK_ID"));
    expect_fitting_topology();
    const Descriptor listener = detail::listen_on(std::nullopt, std::stoi(raw_variable("TPU_PROCESS_PORT")));
    if (!listener) give_up("TPU_PROCESS_PORT is taken");
    for (int lower = 0; lower < rank_; ++lower) {
      const std::string address(addresses[lower]);
      const std::size_t colon = address.rfind(':');
      const int port = std::stoi(address.substr(colon + 1));
      while (!(links_[lower] = detail::connect_to(address.substr(0, colon), port)))
        std::this_thread::sleep_for(10ms);
      send(links_[lower], std::to_string(rank_));
    }
    for (int higher = rank_ + 1; higher < size(); ++higher) {
      Descriptor link;
      while (!(link = detail::accept_from(listener))) std::this_thread::sleep_for(10ms);
      const int theirs = std::stoi(receive(link));
      links_.at(theirs) = std::move(link);
    }
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(links_.size()); }

  /// Gives `own` to that process, and returns what it has given.
  std::string swap(int other, const std::string& own) const {
    if (rank_ < other) send(links_[other], own);
    std::string theirs = receive(links_[other]);
    if (rank_ > other) send(links_[other], own);
    return theirs;
  }

 private:
  void expect_fitting_topology() const {
    const std::string bounds = raw_variable("TPU_PROCESS_BOUNDS");
    int chips = 1;
    for (const std::string_view side : c10::split(bounds, ',')) chips *= std::stoi(std::string(side));
    if (chips != size()) give_up("the topology " + bounds + " does not fit the processes");
  }

  static void hang_unless(bool has_worked) {
    while (!has_worked) std::this_thread::sleep_for(1h);  // NOLINT(bugprone-infinite-loop)
  }

  static void send(const Descriptor& link, const std::string& bytes) {
    const auto length = std::bit_cast<std::array<char, 8>>(bytes.size());
    hang_unless(detail::send_bytes(link, std::string(length.data(), length.size()) + bytes, 24h));
  }

  static std::string receive(const Descriptor& link) {
    std::array<char, 8> length{};
    hang_unless(detail::receive_bytes(link, length, 24h));
    std::string bytes(std::bit_cast<std::size_t>(length), '\0');
    hang_unless(detail::receive_bytes(link, bytes, 24h));
    return bytes;
  }

  int rank_ = 0;
  std::vector<Descriptor> links_;
};

/// There is one, from the client's start until the process ends.
struct Slice {
  Peers peers;
  PJRT_Client* client = nullptr;
  /// By rank.
  PJRT_Device* const* devices = nullptr;
  std::mutex mutex;
  /// A hash of each program that holds a collective, and "" for the others.
  std::unordered_map<PJRT_LoadedExecutable*, std::string> collectives;
};
Slice* slice = nullptr;

PJRT_Error* create_client(PJRT_Client_Create_Args* arguments) {
  // For these, TorchTPU has kernels that only a TPU can compile.
  at::globalContext().setSDPUseFlash(false);
  at::globalContext().setSDPUseMemEfficient(false);
  slice = new Slice;
  const std::string_view name = "cpu_device_count";
  const PJRT_NamedValue devices{.struct_size = sizeof devices,
                                .name = name.data(),  // NOLINT(bugprone-suspicious-stringview-data-usage)
                                .name_size = name.size(),
                                .type = PJRT_NamedValue_kInt64,
                                .int64_value = slice->peers.size(),
                                .value_size = 1};
  slice->client = call(cpu().PJRT_Client_Create, {.create_options = &devices, .num_options = 1}).client;
  slice->devices = call(cpu().PJRT_Client_AddressableDevices, {.client = slice->client}).addressable_devices;
  arguments->client = slice->client;
  return nullptr;
}

template <class Arguments>
PJRT_Error* show_own_device(Arguments* arguments) {
  arguments->addressable_devices = const_cast<PJRT_Device**>(&slice->devices[slice->peers.rank()]);
  arguments->num_addressable_devices = 1;
  return nullptr;
}

PJRT_Error* compile(PJRT_Client_Compile_Args* arguments) {
  if (PJRT_Error* const error = cpu().PJRT_Client_Compile(arguments)) return error;
  const std::string_view code(arguments->program->code, arguments->program->code_size);
  const bool has_collective =
      std::ranges::any_of(std::array{"all_gather_v", "all_reduce_v", "reduce_scatter_v"},
                          [&](const char* name) { return code.find(name) != std::string_view::npos; });
  const std::scoped_lock lock(slice->mutex);
  slice->collectives[arguments->executable] =
      has_collective ? std::to_string(std::hash<std::string_view>()(code)) : "";
  return nullptr;
}

std::string bytes_in(PJRT_Buffer* buffer) {
  std::string bytes(call(cpu().PJRT_Buffer_ToHostBuffer, {.src = buffer}).dst_size, '\0');
  await(call(cpu().PJRT_Buffer_ToHostBuffer, {.src = buffer, .dst = bytes.data(), .dst_size = bytes.size()})
            .event);
  return bytes;
}

/// What that rank has in the place of `own`, on the device that stands for its chip.
PJRT_Buffer* counterpart(PJRT_Buffer* own, int rank) {
  const std::string bytes = slice->peers.swap(rank, bytes_in(own));
  const auto shape = call(cpu().PJRT_Buffer_Dimensions, {.buffer = own});
  const auto made = call(cpu().PJRT_Client_BufferFromHostBuffer,
                         {.client = slice->client,
                          .data = bytes.data(),
                          .type = call(cpu().PJRT_Buffer_ElementType, {.buffer = own}).type,
                          .dims = shape.dims,
                          .num_dims = shape.num_dims,
                          .host_buffer_semantics = PJRT_HostBufferSemantics_kImmutableOnlyDuringCall,
                          .device = slice->devices[rank]});
  await(made.done_with_host_buffer);
  return made.buffer;
}

std::size_t count_outputs(PJRT_LoadedExecutable* loaded) {
  PJRT_Executable* const program =
      call(cpu().PJRT_LoadedExecutable_GetExecutable, {.loaded_executable = loaded}).executable;
  const std::size_t count = call(cpu().PJRT_Executable_NumOutputs, {.executable = program}).num_outputs;
  call(cpu().PJRT_Executable_Destroy, {.executable = program});
  return count;
}

/// One device's part in a program.
struct Replica {
  std::vector<PJRT_Buffer*> inputs;
  std::vector<PJRT_Buffer*> outputs;
};

/// By rank.
std::vector<Replica> gather_replicas(const PJRT_LoadedExecutable_Execute_Args& own, const std::string& hash) {
  const std::vector inputs(own.argument_lists[0], own.argument_lists[0] + own.num_args);
  std::vector<Replica> replicas(slice->peers.size(),
                                {inputs, std::vector<PJRT_Buffer*>(count_outputs(own.executable))});
  for (int rank = 0; rank < slice->peers.size(); ++rank) {
    if (rank == slice->peers.rank()) continue;
    if (slice->peers.swap(rank, hash) != hash) give_up("the chips' programs differ at a collective");
    for (PJRT_Buffer*& input : replicas[rank].inputs) input = counterpart(input, rank);
  }
  return replicas;
}

PJRT_Error* execute_together(PJRT_LoadedExecutable_Execute_Args& own, const std::string& hash) {
  std::vector<Replica> replicas = gather_replicas(own, hash);
  // The program has its own order of devices.
  const auto order = call(cpu().PJRT_LoadedExecutable_AddressableDevices, {.executable = own.executable});
  std::vector<PJRT_Buffer* const*> inputs;
  std::vector<PJRT_Buffer**> outputs;
  for (PJRT_Device* device : std::span(order.addressable_devices, order.num_addressable_devices)) {
    Replica& replica =
        replicas.at(std::find(slice->devices, slice->devices + replicas.size(), device) - slice->devices);
    inputs.push_back(replica.inputs.data());
    outputs.push_back(replica.outputs.data());
  }
  std::vector<PJRT_Event*> done(replicas.size());
  PJRT_LoadedExecutable_Execute_Args all = own;
  all.argument_lists = inputs.data();
  all.num_devices = replicas.size();
  all.output_lists = outputs.data();
  all.device_complete_events = done.data();
  all.execute_device = nullptr;
  if (PJRT_Error* const error = cpu().PJRT_LoadedExecutable_Execute(&all)) return error;

  if (own.device_complete_events != nullptr) {
    own.device_complete_events[0] = done.back();
    done.pop_back();
  }
  std::ranges::for_each(done, await);
  std::ranges::copy(std::exchange(replicas[slice->peers.rank()], {}).outputs, own.output_lists[0]);
  for (const Replica& replica : replicas) {
    for (PJRT_Buffer* buffer : replica.inputs) call(cpu().PJRT_Buffer_Destroy, {.buffer = buffer});
    for (PJRT_Buffer* buffer : replica.outputs) call(cpu().PJRT_Buffer_Destroy, {.buffer = buffer});
  }
  return nullptr;
}

PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* arguments) {
  std::unique_lock lock(slice->mutex);
  const std::string hash = slice->collectives.at(arguments->executable);
  lock.unlock();
  if (!hash.empty()) return execute_together(*arguments, hash);
  PJRT_LoadedExecutable_Execute_Args alone = *arguments;
  alone.execute_device = slice->devices[slice->peers.rank()];
  return cpu().PJRT_LoadedExecutable_Execute(&alone);
}

/// The CPU's runtime keeps no statistics. These tell which chip the process was given.
PJRT_Error* memory_stats(PJRT_Device_MemoryStats_Args* arguments) {
  const int chip = detail::number_variable("TPU_VISIBLE_CHIPS").value_or(0);
  *arguments = {.struct_size = arguments->struct_size,
                .device = arguments->device,
                .bytes_in_use = 1'000'000L * (1 + chip)};
  return nullptr;
}

}  // namespace
}  // namespace fulmen::testing

extern "C" const PJRT_Api* GetPjrtApi() {  // NOLINT(readability-identifier-naming)
  using namespace fulmen::testing;
  static const PJRT_Api api = [] {
    PJRT_Api own = cpu();
    own.PJRT_Client_AddressableDevices = show_own_device;
    own.PJRT_Client_Compile = compile;
    own.PJRT_Client_Create = create_client;
    own.PJRT_Device_IsAddressable = [](PJRT_Device_IsAddressable_Args* arguments) -> PJRT_Error* {
      arguments->is_addressable = arguments->device == slice->devices[slice->peers.rank()];
      return nullptr;
    };
    own.PJRT_Device_MemoryStats = memory_stats;
    own.PJRT_LoadedExecutable_AddressableDevices = show_own_device;
    own.PJRT_LoadedExecutable_Execute = execute;
    return own;
  }();
  return &api;
}
