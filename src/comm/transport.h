#pragma once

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

/// A group's c10d process groups, and waits on them that end when the job does.
class Transport {
 public:
  /// This is collective, as is whatever else makes a process group.
  Transport(const Placement& place, const Connections& job, const JobSettings& settings, Watchdog& watchdog);
  ~Transport();

  void connect_device(const at::Device& device, const MakeBackend& make);
  /// Ends the device's open sums, for which whatever next touches the device would wait for ever.
  void abort_device();

  /// Every rank's `bytes`, which have one size.
  std::vector<std::string> all_gather(std::string_view bytes);

  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);
  void start_sum(const at::Tensor& tensor);
  void finish_sums();
  /// Drops sums that some ranks started and others never will.
  void abandon_sums();

 private:
  using ProcessGroup = c10::intrusive_ptr<c10d::ProcessGroup>;
  struct Pending;

  ProcessGroup make_process_group(at::DeviceType type, const MakeBackend& make);
  ProcessGroup make_gloo();
  /// `tensor` as it can travel: contiguous, and on the CPU if no process group serves its device.
  at::Tensor stage(const at::Tensor& tensor) const;
  const ProcessGroup& group_for(const at::Tensor& staged) const {
    return staged.is_cpu() ? host_ : on_device_;
  }
  void wait(const Pending& pending);

  const Placement& place_;
  Watchdog& watchdog_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::string address_;
  std::string network_interface_;
  int groups_made_ = 0;
  bool shared_memory_ = false;
  ProcessGroup host_;
  /// On Gloo this is not `host_`, so that an exchange never pairs with a sum that another rank began early.
  ProcessGroup host_sums_;
  std::optional<at::Device> device_;
  ProcessGroup on_device_;
  std::vector<Pending> sums_;
};

}  // namespace fulmen::detail
