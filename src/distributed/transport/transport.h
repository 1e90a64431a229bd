#pragma once

#include <list>

#include <fulmen/core/metrics.h>

#include "distributed/transport/watchdog.h"

namespace c10d {
class Backend;
class Store;
class Work;
}  // namespace c10d

namespace fulmen::detail {

struct Connections;
class DeviceLink;

using MakeBackend = std::function<c10::intrusive_ptr<c10d::Backend>(const c10::intrusive_ptr<c10d::Store>&)>;

/// What is done in place to a bucket. For the last two, it has one row for each rank.
enum class BucketCollective : std::uint8_t {
  all_reduce,
  /// Leaves the sum of its own row on each rank, and anything in the other rows.
  reduce_scatter,
  /// On the CPU, its rows may lie apart.
  all_gather,
};

/// A group's c10d backends, and waits on them that end when the job does.
class Transport {
 public:
  /// This is collective, as is whatever else makes a backend. Without a `host` backend, it takes shared
  /// memory or Gloo.
  Transport(const Placement& place, const Connections& job, const JobSettings& settings, Watchdog& watchdog,
            const MakeBackend& host);
  ~Transport();

  const std::string& address() const { return address_; }
  double core_share() const { return core_share_; }

  bool is_connected(const at::Device& device) const { return connected_ == device; }
  void connect_device(const at::Device& device, const MakeBackend& make);
  /// For a job that has failed. Ends the device's open sums, for which whatever next touches the device would
  /// wait for ever.
  void abort_device();
  /// Whether that has aborted a sum whose result was already in use. It holds until the next
  /// `connect_device`.
  bool has_aborted_a_sum() const { return aborted_a_sum_; }

  /// A device's backend needs its calls in one order on all ranks. So while the ranks have started different
  /// numbers of buckets, other collectives go by way of the CPU.
  std::size_t open_buckets() const;
  void set_in_order(bool in_order) { in_order_ = in_order; }

  // See `Group`.
  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);
  void gather(const at::Tensor& own, const std::vector<at::Tensor>& all);
  void scatter(const at::Tensor& own, const std::vector<at::Tensor>& all);
  void start(BucketCollective collective, const at::Tensor& bucket);
  void finish_oldest();
  /// Collective. Drops buckets that some ranks started and others never will.
  void abandon_buckets();

 private:
  using Backend = c10::intrusive_ptr<c10d::Backend>;
  using Collective = std::function<c10::intrusive_ptr<c10d::Work>(c10d::Backend&)>;
  struct Pending;

  /// Each backend gets keys of its own in the store. Those of one `kind` are made by all ranks or by none.
  Backend make_backend(const std::string& kind, const MakeBackend& make);
  Backend make_gloo(const c10::intrusive_ptr<c10d::Store>& store);
  /// Gloo gives a rank's place to whoever connects first. So nothing of value travels until every rank has
  /// heard from every other, and has said so in the store. A rank whose place was taken never does.
  void call_roll(c10d::Backend& gloo, int interfaces, c10d::Store& store);
  void connect_buckets_by_gloo();
  /// `tensor` where it can travel: on the CPU, unless its device has a backend that is `usable`.
  at::Tensor stage(const at::Tensor& tensor, bool usable) const;
  /// Starts `collective` on the device's backend, or on `host` if `staged` is on the CPU.
  Pending launch(const Backend& host, const at::Tensor& tensor, const at::Tensor& staged,
                 const Collective& collective);
  /// A flat tensor for Gloo to receive into, which is free again once all views of it are gone.
  at::Tensor receiving_memory(const at::Tensor& like);
  void wait(const Pending& pending);
  void wait_for_device();
  std::int64_t least_of_ranks(std::int64_t number);

  const Placement& place_;
  Watchdog& watchdog_;
  c10::intrusive_ptr<c10d::Store> store_;
  std::string address_;
  std::string network_interface_;
  std::map<std::string, int> backends_made_;
  double core_share_ = 1;
  bool on_gloo_ = false;
  Backend host_;
  /// On Gloo this is not `host_`, so that an exchange never pairs with a bucket that another rank began
  /// early.
  Backend host_buckets_;
  std::optional<at::Device> connected_;
  /// Null if that device has no backend.
  std::unique_ptr<DeviceLink> device_;
  bool in_order_ = true;
  bool aborted_a_sum_ = false;
  std::list<Pending> buckets_;
  std::vector<at::Tensor> receiving_;
};

}  // namespace fulmen::detail
