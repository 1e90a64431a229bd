#include "comm/transport.h"

#include <future>

#ifndef USE_C10D_GLOO
#define USE_C10D_GLOO
#endif
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include "comm/rendezvous.h"
#include "comm/shared_memory.h"
#include "comm/tree.h"
#include "core/binary.h"
#include "core/environment.h"
#include "core/messages.h"
#include "core/resources.h"

namespace fulmen::detail {
namespace {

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
      host_ = make_process_group(at::kCPU, host);
    } else if (store_->get_to_str("transport") == "memory") {
      host_ = make_process_group(at::kCPU, [&](const auto& store) {
        return make_shared_memory(*store, place.rank, place.world_size, [this] { watchdog_.poll(); });
      });
    }
    on_gloo_ = !host_;
    if (on_gloo_) {
      host_ = make_process_group(at::kCPU, [&](const auto& store) { return make_tree(make_gloo(store)); });
      connect_buckets_by_gloo();
    } else {
      host_buckets_ = host_;
    }
    rank_zero_debug(concat("the ranks communicate through ", host_->getDefaultBackend()->getBackendName()));
  } catch (const std::exception&) {
    watchdog.throw_cause_of(describe(std::current_exception()));
  }
}

Transport::~Transport() = default;

Transport::ProcessGroup Transport::make_process_group(at::DeviceType type, const MakeBackend& make) {
  const auto store = c10::make_intrusive<c10d::PrefixStore>(concat("group", groups_made_++), store_);
  const c10::intrusive_ptr<c10d::Backend> backend = make(store);
  if (!backend) return nullptr;
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, place_.rank, place_.world_size);
  group->setBackend(type, c10d::ProcessGroup::CUSTOM, backend);
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  return group;
}

void Transport::connect_buckets_by_gloo() {
  host_buckets_.reset();
  host_buckets_ = make_process_group(at::kCPU, [&](const auto& store) { return make_gloo(store); });
}

c10::intrusive_ptr<c10d::Backend> Transport::make_gloo(const c10::intrusive_ptr<c10d::Store>& store) const {
  using c10d::ProcessGroupGloo;
  // Gloo aborts the process if it cannot accept a connection. The first group asks for the second's
  // descriptors too, as the store may still be accepting as many.
  reserve_descriptors((host_ ? 1 : 2) * (place_.world_size + 4),
                      concat("Gloo on ", place_.world_size, " ranks"));
  // The watchdog keeps the time, as some waits have no limit.
  const auto options = ProcessGroupGloo::Options::create(std::chrono::days(365));
  try {
    options->devices.push_back(network_interface_.empty()
                                   ? ProcessGroupGloo::createDeviceForHostname(address_)
                                   : ProcessGroupGloo::createDeviceForInterface(network_interface_));
  } catch (const std::exception& error) {
    if (with_limit(error.what()) != error.what()) throw;  // The interface is not at fault.
    throw Error(
        "cannot use ", network_interface_.empty() ? address_ : "the network interface " + network_interface_,
        "; set network_interface to one that `ip address` lists (", describe(std::current_exception()), ")");
  }
  return c10::make_intrusive<ProcessGroupGloo>(store, place_.rank, place_.world_size, options);
}

void Transport::connect_device(const at::Device& device, const MakeBackend& make) {
  if (device.is_cpu() || device_ == device) return;
  on_device_ = make_process_group(device.type(), make);
  device_ = device;
}

void Transport::abort_device() {
  if (const ProcessGroup group = std::exchange(on_device_, nullptr)) group->abort();
  device_.reset();
}

at::Tensor Transport::stage(const at::Tensor& tensor) const {
  return on_device_ && tensor.device() == device_ ? tensor : tensor.cpu();
}

void Transport::all_reduce(const at::Tensor& tensor, Reduce reduce) {
  c10d::AllreduceOptions options;
  if (reduce == Reduce::min) options.reduceOp = c10d::ReduceOp::MIN;
  if (reduce == Reduce::max) options.reduceOp = c10d::ReduceOp::MAX;
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> staged = {stage(tensor).contiguous()};
  wait({group_for(staged[0])->allreduce(staged, options), tensor, staged[0]});
  if (reduce == Reduce::mean) tensor.div_(place_.world_size);
}

void Transport::broadcast(const at::Tensor& tensor, int root) {
  const at::NoGradGuard no_grad;
  const at::Tensor staged = stage(tensor).contiguous();
  // As bytes, since the backends take only some types.
  std::vector<at::Tensor> bytes = {flat_view(staged).view(at::kByte)};
  wait({group_for(staged)->broadcast(bytes, {.rootRank = root}), tensor, staged});
}

void Transport::gather(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  std::vector<std::vector<at::Tensor>> outputs(place_.rank == 0 ? 1 : 0, all);
  std::vector<at::Tensor> input = {own};
  wait({host_->getDefaultBackend()->gather(outputs, input), own, own});
}

void Transport::scatter(const at::Tensor& own, const std::vector<at::Tensor>& all) {
  std::vector<std::vector<at::Tensor>> inputs(place_.rank == 0 ? 1 : 0, all);
  std::vector<at::Tensor> output = {own};
  wait({host_->getDefaultBackend()->scatter(output, inputs), own, own});
}

void Transport::start(BucketCollective collective, const at::Tensor& bucket) {
  std::vector<at::Tensor> staged = {stage(bucket)};
  const auto backend = (staged[0].is_cpu() ? host_buckets_ : on_device_)->getDefaultBackend();
  if (collective == BucketCollective::all_reduce) {
    buckets_.push_back({backend->allreduce(staged), bucket, staged[0]});
    return;
  }
  if (collective == BucketCollective::all_gather) {
    std::vector<std::vector<at::Tensor>> all = {staged[0].unbind()};
    std::vector<at::Tensor> input = {all[0][place_.rank]};
    buckets_.push_back({backend->allgather(all, input), bucket, staged[0]});
    return;
  }
  at::Tensor rows = staged[0].view({-1});
  at::Tensor own = staged[0][place_.rank];
  if (on_gloo_ && rows.is_cpu()) {
    // Gloo's own is an all-reduce of a copy: twice the traffic, and sums whose order depends on their place.
    at::Tensor received = receiving_memory(rows);
    std::vector<std::int64_t> even;
    const auto add_up = [own, parts = received.view(staged[0].sizes())] {
      for (std::int64_t rank = 1; rank < parts.size(0); ++rank) {
        reduce_pair(own, rank == 1 ? parts[0] : own, parts[rank], c10d::ReduceOp::SUM);
      }
    };
    buckets_.push_back({backend->alltoall_base(received, rows, even, even), bucket, staged[0], add_up});
    return;
  }
  buckets_.push_back({backend->_reduce_scatter_base(own, rows), bucket, staged[0]});
}

at::Tensor Transport::receiving_memory(const at::Tensor& like) {
  // Blocks that came and went would leave holes in the heap.
  auto block =
      std::ranges::find(receiving_, 1, [](const at::Tensor& bytes) { return bytes.storage().use_count(); });
  if (block == receiving_.end()) block = receiving_.insert(block, at::empty({0}, at::kByte));
  return block->resize_({static_cast<std::int64_t>(like.nbytes())}).view(like.scalar_type());
}

void Transport::finish_oldest() {
  const Pending oldest = std::move(buckets_.front());
  buckets_.pop_front();
  wait(oldest);
}

void Transport::abandon_buckets() {
  buckets_.clear();
  abort_device();
  // The rank that started the fewest is through first. It hangs up, which ends the buckets of the others. In
  // shared memory, nothing has begun until it is awaited.
  if (on_gloo_) connect_buckets_by_gloo();
}

void Transport::wait(const Pending& pending) {
  if (!on_gloo_ || !pending.staged.is_cpu()) {
    pending.work->wait();  // Shared memory polls the watchdog, and a device makes its stream wait.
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
