#pragma once

#include <memory>

#include "comm/transport.h"

namespace fulmen::detail {

/// The ranks of a job, and their collectives. A single process is a group of one.
///
/// Every collective opens with one exchange of the same small size, which carries its name. So ranks that
/// call different things still meet, and all throw a `JobError` that says who called what.
class Group {
 public:
  Group() = default;
  /// Waits for the other ranks. Only rank 0 has a `listener`. `settings` must outlive the group.
  Group(Placement place, const JobSettings& settings, Descriptor listener, Supervisor& supervisor);

  const Placement& place() const { return place_; }
  int rank() const { return place_.rank; }
  int size() const { return place_.world_size; }

  /// Gives tensors on `device` a backend of their own. Where `make` gives none, they go by way of the CPU.
  void connect_device(const at::Device& device, const MakeBackend& make);

  /// Every rank's `payload`, by rank.
  std::vector<std::string> exchange(std::string_view name, std::string_view payload = {},
                                    WaitPolicy policy = WaitPolicy::until_timeout);

  /// These work in place. The ranks must have agreed on shapes and types, in an exchange just before.
  void all_reduce(const at::Tensor& tensor, Reduce reduce);
  void broadcast(const at::Tensor& tensor, int root);

  /// Starts summing a contiguous tensor with no exchange before it. One must come before `finish_sums`.
  void start_sum(const at::Tensor& tensor);
  void finish_sums();

  /// Makes the other ranks throw at their next collective, with `what` after this rank's name. If they do not
  /// come within seconds, the job ends.
  void announce_failure(const std::string& what) noexcept;

  /// Whether the ranks can still run collectives.
  bool healthy() const { return !watchdog_ || !watchdog_->failed(); }

  /// See `Watchdog`.
  void set_in_call(bool in_call);
  void leave();

 private:
  Placement place_;
  // These are null in a group of one.
  Supervisor* supervisor_ = nullptr;
  std::unique_ptr<Watchdog> watchdog_;
  std::unique_ptr<Transport> transport_;
};

}  // namespace fulmen::detail
