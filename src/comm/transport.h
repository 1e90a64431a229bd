#pragma once

#include <list>

#include <fulmen/core/metrics.h>

#include "comm/watchdog.h"

namespace c10d {
class Backend;
class ProcessGroup;
class Store;
}  // namespace c10d

namespace fulmen::detail {

struct Connections;

using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(const c10::intrusive_ptr<c10d::Store>&)>;

/// What is done in place to a bucket. For the last two, it has one row for each rank.
enum class BucketCollective : std::uint8_t {
  all_reduce,
  /// Leaves the sum of its own row on each rank, and anything in the other rows.
  reduce_scatter,
  /// Its rows may lie apart.
  all_gather,
};

/// A group's c10d process groups, and waits on them that end when the job does.
class Transport {
 public:
  /// This is collective, as is whatever else makes a process group. Without a `host` backend, it takes shared
  /// memory or Gloo.
  Transport(const Placement& place, const Connections& job, const JobSettings& settings, Watchdog& watchdog,
            const MakeBackend& host);
  ~Transport();

  void connect_device(const at::Device& device, const MakeBackend& make);
  /// Ends the device's open sums, for which whatever next touches the device would wait for ever.
  void abort_device();

  // See `Group`.
  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);
  void gather(const at::Tensor& own, const std::vector<at::Tensor>& all);
  void scatter(const at::Tensor& own, const std::vector<at::Tensor>& all);
  void start(BucketCollective collective, const at::Tensor& bucket);
  void finish_oldest();
  /// Drops buckets that some ranks started and others never will.
  void abandon_buckets();

 private:
  using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;
  struct Pending;

  ProcessGroup make_process_group(at::DeviceType type, const MakeBackend& make);
  c10::intrusive_ptr<c10d::Backend> make_gloo(const c10::intrusive_ptr<c10d::Store>& store) const;
  void connect_buckets_by_gloo();
  /// `tensor` where it can travel: on the CPU, if no process group serves its device.
  at::Tensor stage(const at::Tensor& tensor) const;
  const ProcessGroup& group_for(const at::Tensor& staged) const {
    return staged.is_cpu() ? host_ : on_device_;
  }
  /// A flat tensor for Gloo to receive into, which is free again once all views of it are gone.
  at::Tensor receiving_memory(const at::Tensor& like);
  void wait(const Pending& pending);

  const Placement& place_;
  Watchdog& watchdog_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::string address_;
  std::string network_interface_;
  int groups_made_ = 0;
  bool on_gloo_ = false;
  ProcessGroup host_;
  /// On Gloo this is not `host_`, so that an exchange never pairs with a bucket that another rank began
  /// early.
  ProcessGroup host_buckets_;
  std::optional<at::Device> device_;
  ProcessGroup on_device_;
  std::list<Pending> buckets_;
  std::vector<at::Tensor> receiving_;
};

}  // namespace fulmen::detail
