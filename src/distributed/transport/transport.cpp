#include "distributed/transport/transport.h"

#include <future>
#include <sstream>

#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <torch/types.h>

#include "base/core/binary.h"
#include "base/core/environment.h"
#include "base/core/messages.h"
#include "base/core/resources.h"
#include "distributed/transport/core_share.h"
#include "distributed/transport/device_link.h"
#include "distributed/transport/rendezvous.h"
#include "distributed/transport/shared_memory.h"
#include "distributed/transport/tree.h"

namespace fulmen::detail {
namespace {

/// Gloo's all-gather goes through a copy. From this length on, a broadcast for each row costs less.
constexpr std::size_t long_row_bytes = 1U << 20U;

bool wants_shared_memory(const Placement& place) {
  const std::string transport = variable("FULMEN_TRANSPORT").value_or("auto");
  OptionCheck("the environment")
      .that(transport == "auto" || transport == "gloo", "FULMEN_TRANSPORT", transport, "auto or gloo");
  return place.one_machine() && transport == "auto";
}

}  // namespace

/// Work on `staged`, whose result belongs in `tensor`.
struct Transport::Pending {
  c10::intrusive_ptr<c10d::Work> work;
  at::Tensor tensor;
  at::Tensor staged;
  /// Its place among the device's collectives.
  std::int64_t number = 0;
  /// Whether the next one in line is part of the same bucket.
  bool goes_on = false;
  /// What is left to do afterwards.
  std::function<void()> finish = nullptr;
};

Transport::Transport(const Placement& place, const Connections& job, const JobSettings& settings,
                     Watchdog& watchdog, const MakeBackend& host)
    : place_(place),
      watchdog_(watchdog),
      store_(job.store),
      address_(job.address),
      network_interface_(place.one_machine() ? "" : settings.network_interface) {
  watchdog.enter("start-up", WaitPolicy::until_timeout);
  try {
    // Rank 0 decides, as the ranks of a launcher that says little may differ on whether they share a machine.
    if (place.rank == 0) store_->set("transport", wants_shared_memory(place) ? "memory" : "gloo");
    if (host) {
      host_ = make_backend("host", host);
    } else {
      core_share_ = agree_on_core_share(*store_, place.world_size);
    }
    if (!host_ && store_->get_to_str("transport") == "memory") {
      host_ = make_backend("host", [&](const auto& store) {
        return make_shared_memory(*store, place.rank, place.world_size, core_share_ >= 1,
                                  [this] { watchdog_.poll(); });
      });
    }
    on_gloo_ = !host_;
    if (on_gloo_) {
      host_ = make_backend("host", [&](const auto& store) { return make_tree(make_gloo(store)); });
      connect_buckets_by_gloo();
    } else {
      host_buckets_ = host_;
    }
    // The store ends with rank 0's group, which the program may drop at once.
    if (!host) count_in(*store_, "started", place.world_size, /*waits=*/place.rank == 0);
    rank_zero_debug(concat("the ranks communicate through ", host_->getBackendName()));
  } catch (const std::exception&) {
    watchdog.throw_cause_of(describe(std::current_exception()));
  }
}

Transport::~Transport() = default;

Transport::Backend Transport::make_backend(const std::string& kind, const MakeBackend& make) {
  return make(c10::make_intrusive<c10d::PrefixStore>(concat(kind, backends_made_[kind]++), store_));
}

void Transport::connect_buckets_by_gloo() {
  host_buckets_.reset();
  host_buckets_ = make_backend("buckets", [&](const auto& store) { return make_gloo(store); });
}

Transport::Backend Transport::make_gloo(const c10::intrusive_ptr<c10d::Store>& store) {
  using c10d::ProcessGroupGloo;
  const auto interfaces = static_cast<int>(std::ranges::count(network_interface_, ',') + 1);
  // Gloo aborts the process if it cannot accept a connection. The first group asks for the second's
  // descriptors too, so that a shortage shows before either connects.
  reserve_descriptors((host_ ? 1 : 2) * interfaces * (place_.world_size + 4),
                      concat("Gloo on ", place_.world_size, " ranks"));
  // The watchdog keeps the time, as some waits have no limit.
  const auto options = ProcessGroupGloo::Options::create(std::chrono::days(365));
  try {
    std::istringstream names(network_interface_);
    for (std::string name; std::getline(names, name, ',');) {
      options->devices.push_back(ProcessGroupGloo::createDeviceForInterface(name));
    }
    if (options->devices.empty())
      options->devices.push_back(ProcessGroupGloo::createDeviceForHostname(address_));
  } catch (const std::exception& error) {
    if (with_limit(error.what()) != error.what()) throw;  // The interface is not at fault.
    throw Error(
        "cannot use ", network_interface_.empty() ? address_ : "the network interface " + network_interface_,
        "; set network_interface to one that `ip address` lists (", describe(std::current_exception()), ")");
  }
  Backend gloo = c10::make_intrusive<ProcessGroupGloo>(store, place_.rank, place_.world_size, options);
  call_roll(*gloo, interfaces, *store);
  return gloo;
}

void Transport::call_roll(c10d::Backend& gloo, int interfaces, c10d::Store& store) {
  at::Tensor sent = torch::zeros({place_.world_size}, at::kByte);
  std::vector<std::int64_t> even;
  // Successive collectives take the interfaces in turn.
  for (int turn = 0; turn < interfaces; ++turn) {
    at::Tensor received = torch::empty_like(sent);
    wait({gloo.alltoall_base(received, sent, even, even), received, received});
  }
  count_in(store, "roll", place_.world_size, /*waits=*/true);
}

void Transport::connect_device(const at::Device& device, const MakeBackend& make) {
  device_.reset();
  aborted_a_sum_ = false;
  connected_ = device;
  if (device.is_cpu()) return;
  // NCCL takes these from the environment alone, as it connects. With the second, it makes all its
  // connections now, and no later call blocks the host for one.
  const std::string interfaces = place_.on_loopback() ? "lo" : network_interface_;
  const DefaultVariable sockets("NCCL_SOCKET_IFNAME", interfaces.empty() ? "" : '=' + interfaces);
  const DefaultVariable at_once("NCCL_RUNTIME_CONNECT", "0");
  const DefaultVariable no_exit("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0");  // A failure is Fulmen's to name.
  const Watchdog::BlindWait connecting(watchdog_,
                                       concat("the connection of ", device, " to the other ranks"));
  if (const Backend backend = make_backend("device", make)) {
    device_ = std::make_unique<DeviceLink>(device, backend, watchdog_);
    // The first collective blocks until all ranks make it. That must not be a bucket, which a rank starts on
    // its own.
    all_reduce(torch::zeros({1}, device), Reduce::sum);
    wait_for_device();
  }
}

void Transport::wait_for_device() {
  while (!device_->is_through()) {
    watchdog_.poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Transport::abort_device() {
  connected_.reset();
  const std::unique_ptr<DeviceLink> device = std::move(device_);
  if (!device) return;
  // The steps that the host has counted may yet get their sums.
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(300);
  while (!device->is_through() && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  aborted_a_sum_ = !device->is_through();
  device->abort();
}

std::size_t Transport::open_buckets() const {
  return buckets_.size();
}

at::Tensor Transport::stage(const at::Tensor& tensor, bool usable) const {
  return usable && device_ && tensor.device() == device_->device() ? tensor : tensor.cpu();
}

Transport::Pending Transport::launch(const Backend& host, const at::Tensor& tensor, const at::Tensor& staged,
                                     const Collective& collective) {
  if (staged.is_cpu()) return {.work = collective(*host), .tensor = tensor, .staged = staged};
  try {
    return {
        .work = device_->start(collective), .tensor = tensor, .staged = staged, .number = device_->started()};
  } catch (const std::exception&) {
    watchdog_.throw_cause_of(describe(std::current_exception()));
  }
}

void Transport::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  c10d::AllreduceOptions options;
  if (reduce == Reduce::min) options.reduceOp = c10d::ReduceOp::MIN;
  if (reduce == Reduce::max) options.reduceOp = c10d::ReduceOp::MAX;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> staged = {stage(tensor, in_order_).contiguous()};
  wait(launch(host_, tensor, staged[0],
              [&](c10d::Backend& backend) { return backend.allreduce(staged, options); }));
  if (reduce == Reduce::mean) tensor.div_(place_.world_size);
}

void Transport::broadcast(const at::Tensor& tensor, int root) {
  const at::NoGradGuard no_grad;
  const at::Tensor staged = stage(tensor, in_order_).contiguous();
  // The backends take only some types, and bytes stand for the rest. On a TPU, a view as bytes is a copy.
  const at::ScalarType type = staged.scalar_type();
  const bool is_usual =
      !staged.is_cpu() && (type == at::kFloat || type == at::kBFloat16 || type == at::kLong);
  std::vector<at::Tensor> sent = {is_usual ? staged : flat_view(staged).view(at::kByte)};
  wait(launch(host_, tensor, staged,
              [&](c10d::Backend& backend) { return backend.broadcast(sent, {.rootRank = root}); }));
}

void Transport::gather(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  std::vector<std::vector<at::Tensor>> outputs(place_.rank == 0 ? 1 : 0, all);
  std::vector<at::Tensor> input = {own};
  wait({host_->gather(outputs, input), own, own});
}

void Transport::scatter(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  std::vector<std::vector<at::Tensor>> inputs(place_.rank == 0 ? 1 : 0, all);
  std::vector<at::Tensor> output = {own};
  wait({host_->scatter(output, inputs), own, own});
}

void Transport::start(BucketCollective collective, const at::Tensor& bucket) {
  std::vector<at::Tensor> staged = {stage(bucket, /*usable=*/true)};
  const auto begin = [&](const Collective& call) {
    buckets_.push_back(launch(host_buckets_, bucket, staged[0], call));
  };
  if (collective == BucketCollective::all_reduce) {
    begin([&](c10d::Backend& backend) { return backend.allreduce(staged); });
    return;
  }
  const bool by_gloo = on_gloo_ && staged[0].is_cpu();
  if (collective == BucketCollective::all_gather && by_gloo && staged[0][0].nbytes() >= long_row_bytes) {
    for (int root = 0; root < place_.world_size; ++root) {
      std::vector<at::Tensor> row = {staged[0][root].view(at::kByte)};
      const bool is_last = root + 1 == place_.world_size;
      buckets_.push_back({.work = host_buckets_->broadcast(row, {.rootRank = root}),
                          .tensor = is_last ? bucket : staged[0],
                          .staged = staged[0],
                          .goes_on = !is_last});
    }
    return;
  }
  if (collective == BucketCollective::all_gather && staged[0].is_cpu()) {
    std::vector<std::vector<at::Tensor>> all = {staged[0].unbind()};
    std::vector<at::Tensor> input = {all[0][place_.rank]};
    begin([&](c10d::Backend& backend) { return backend.allgather(all, input); });
    return;
  }
  at::Tensor rows = staged[0].view({-1});
  at::Tensor own = staged[0][place_.rank];
  if (collective == BucketCollective::all_gather) {
    begin([&](c10d::Backend& backend) { return backend._allgather_base(rows, own); });
    return;
  }
  if (!by_gloo) {
    begin([&](c10d::Backend& backend) { return backend._reduce_scatter_base(own, rows); });
    return;
  }
  // Gloo's own is an all-reduce of a copy: twice the traffic, and sums whose order depends on their place.
  at::Tensor received = receiving_memory(rows);
  std::vector<std::int64_t> even;
  begin([&](c10d::Backend& backend) { return backend.alltoall_base(received, rows, even, even); });
  buckets_.back().finish = [own, parts = received.view(staged[0].sizes())] {
    for (std::int64_t rank = 1; rank < parts.size(0); ++rank) {
      reduce_pair(own, rank == 1 ? parts[0] : own, parts[rank], c10d::ReduceOp::SUM);
    }
  };
}

at::Tensor Transport::receiving_memory(const at::Tensor& like) {
  // Blocks that came and went would leave holes in the heap.
  auto block = std::ranges::find_if(receiving_, is_unshared, &at::Tensor::storage);
  if (block == receiving_.end()) block = receiving_.insert(block, at::empty({0}, at::kByte));
  return block->resize_({static_cast<std::int64_t>(like.nbytes())}).view(like.scalar_type());
}

void Transport::finish_oldest() {
  for (bool goes_on = true; goes_on;) {
    const Pending oldest = std::move(buckets_.front());
    buckets_.pop_front();
    wait(oldest);
    goes_on = oldest.goes_on;
  }
}

void Transport::abandon_buckets() {
  buckets_.clear();
  // The rank that started the fewest is through first. It hangs up, which ends the buckets of the others. In
  // shared memory, nothing has begun until it is awaited.
  if (on_gloo_) connect_buckets_by_gloo();

  // The steps that the host has counted must get their sums, and they will if every rank has started those.
  const std::int64_t started_by_all = least_of_ranks(device_ ? device_->started() : 0);
  const bool will_end = !device_ || device_->awaited() <= started_by_all;
  if (device_ && will_end) wait_for_device();
  const bool all_ended = least_of_ranks(will_end ? 1 : 0) == 1;
  abort_device();
  aborted_a_sum_ = aborted_a_sum_ || !all_ended;
}

std::int64_t Transport::least_of_ranks(std::int64_t number) {
  const at::Tensor least = torch::full({1}, number, torch::kLong);
  all_reduce(least, Reduce::min);
  return least.item<std::int64_t>();
}

void Transport::wait(const Pending& pending) {
  if (!pending.staged.is_cpu()) {
    try {
      device_->await(*pending.work, pending.number);
    } catch (const std::exception&) {
      watchdog_.throw_cause_of(describe(std::current_exception()));
    }
  } else if (!on_gloo_) {
    pending.work->wait();  // Shared memory polls the watchdog.
  } else {
    // Gloo's `wait` cannot be interrupted.
    const auto done = std::make_shared<std::promise<void>>();
    const std::future<void> finished = done->get_future();
    const auto future = pending.work->getFuture();
    future->addCallback([done](c10::ivalue::Future&) { done->set_value(); });
    while (finished.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) watchdog_.poll();
    if (future->hasError()) watchdog_.throw_cause_of(future->tryRetrieveErrorMessage());
  }
  if (pending.finish) pending.finish();
  if (!pending.staged.is_same(pending.tensor)) pending.tensor.copy_(pending.staged);
}

}  // namespace fulmen::detail
