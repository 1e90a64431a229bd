#pragma once

#include <condition_variable>

#include <c10/core/Event.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "distributed/transport/watchdog.h"

namespace fulmen::detail {

/// The collective backend of a device, such as NCCL. Its collectives are queued, and the host runs ahead of
/// them. One that is stuck blocks the host somewhere else, such as in `item()`, so a thread watches how far
/// the device has come.
class DeviceLink {
 public:
  using Work = c10::intrusive_ptr<c10d::Work>;

  DeviceLink(at::Device device, c10::intrusive_ptr<c10d::Backend> backend, Watchdog& watchdog);

  const at::Device& device() const { return device_; }
  /// The collectives that have been queued, and how many of them other work on the device depends on.
  std::int64_t started() const { return started_; }
  std::int64_t awaited() const { return awaited_; }

  Work start(const std::function<Work(c10d::Backend&)>& collective);
  /// Makes the device wait for the collective that was the `number`th to start.
  void await(c10d::Work& work, std::int64_t number);
  /// Whether the device has finished all that it was made to wait for.
  bool is_through() const;

  /// Ends the open collectives, and leaves anything in their tensors.
  void abort();

 private:
  std::shared_ptr<c10::Event> record() const;
  bool has_passed(const c10::Event& event) const;
  void watch(const std::stop_token& stop);

  const at::Device device_;
  const c10::intrusive_ptr<c10d::Backend> backend_;
  Watchdog& watchdog_;
  /// What its waits are called in an error.
  const std::string name_ = concat("a collective on ", device_);
  std::int64_t started_ = 0;
  std::int64_t awaited_ = 0;

  mutable std::mutex mutex_;
  /// Follows the latest wait. It is null once the device is known to have passed it.
  std::shared_ptr<c10::Event> latest_;
  /// It runs only if the device has events.
  std::jthread thread_;
};

}  // namespace fulmen::detail
