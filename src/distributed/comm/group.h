#pragma once

#include <memory>

#include "distributed/transport/transport.h"

namespace fulmen::detail {

/// What a rank brings to an exchange.
struct Offer {
  /// Any text, of which the ranks learn only whether it is the same on all.
  std::string_view claim = {};
  /// As many on every rank.
  std::vector<double> numbers = {};
  WaitPolicy policy = WaitPolicy::until_timeout;
};

struct Totals {
  std::vector<double> sums;
  /// Whether all ranks made the same claim.
  bool unanimous = true;
};

enum class Receivers : std::uint8_t { all, rank_zero };

/// The ranks of a job, and their collectives. A single process is a group of one.
///
/// Every collective opens with an exchange: one all-reduce of a fixed size, which carries a hash of its name.
/// So ranks that call different things still meet, and all throw a `JobError` that says who called what.
class Group {
 public:
  Group() = default;
  /// Waits for the other ranks. Only rank 0 has a `listener`. `settings` must outlive the group.
  Group(const Placement& place, const JobSettings& settings, Descriptor listener, Supervisor& supervisor);
  /// For ranks that have met, and whose tensors on the CPU go through the backend that `host` makes.
  Group(Placement place, const JobSettings& settings, Connections job, Supervisor& supervisor,
        const MakeBackend& host);

  const Placement& place() const { return place_; }
  int rank() const { return place_.rank; }
  int size() const { return place_.world_size; }

  /// The cores that this rank can count on, given what the others on its machine may use.
  double core_share() const { return transport_ ? transport_->core_share() : 1; }

  /// The address at which the other ranks reach this one.
  std::string address() const { return transport_ ? transport_->address() : place_.address; }

  /// Runs a vendor's call that may wait for the other ranks. If it lasts past the timeout, the job ends.
  void within_timeout(std::string name, const std::function<void()>& work);

  /// Collective. Gives tensors on `device` a backend of their own. They go by way of the CPU where `make`
  /// gives none, and if two ranks' devices have the same `id` that is not empty.
  void connect_device(const at::Device& device, std::string_view id, const MakeBackend& make);

  /// Opens a collective, and adds up the ranks' numbers. A number's sum does not depend on its place.
  Totals exchange(std::string_view name, Offer offer = {});

  // The ranks must have agreed on these, and on shapes and types, in an exchange before them. Complex
  // numbers travel as pairs of real ones, as NCCL has no type for them.

  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);
  /// Between each rank's `own` and its entry of `all`, which only rank 0 gives. The tensors are contiguous,
  /// on the CPU, and of any sizes.
  void gather(const at::Tensor& own, const std::vector<at::Tensor>& all);
  void scatter(const at::Tensor& own, const std::vector<at::Tensor>& all);
  /// Every rank's `bytes`, of any length, by rank. Ranks that are not among the `receivers` get none.
  std::vector<at::Tensor> gather_bytes(const at::Tensor& bytes, Receivers receivers);

  /// Starts a collective with no exchange before it. One must come before `finish_oldest`, and by then
  /// all ranks must have started the same ones.
  void start(BucketCollective collective, const at::Tensor& bucket);
  void finish_oldest();

  /// Makes the other ranks throw at their next collective, with `what` after this rank's name. If they do not
  /// come within seconds, the job ends.
  void announce_failure(const std::string& what) noexcept;

  /// Whether the ranks can still run collectives.
  bool healthy() const { return !watchdog_ || !watchdog_->failed(); }

  /// Whether the failure of this call has ended a sum on the device that later work there has used.
  bool has_aborted_a_sum() const { return transport_ && transport_->has_aborted_a_sum(); }

  /// See `Watchdog`.
  void set_in_call(bool in_call);
  void leave();

 private:
  /// With a `failure`, it is an announcement.
  Totals meet(std::string_view name, Offer offer, const std::optional<std::string>& failure);
  [[noreturn]] void throw_mismatch(std::string_view call);
  bool shares_a_device(std::string_view id);
  /// What an error must say besides its cause.
  std::string damage() const;

  Placement place_;
  Supervisor* supervisor_ = nullptr;
  // These are null in a group of one.
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace fulmen::detail
