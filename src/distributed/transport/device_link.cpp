#include "distributed/transport/device_link.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fulmen::detail {

DeviceLink::DeviceLink(at::Device device, c10::intrusive_ptr<c10d::Backend> backend, Watchdog& watchdog)
    : device_(device), backend_(std::move(backend)), watchdog_(watchdog) {
  try {
    record()->query();
  } catch (const c10::Error&) {  // LibTorch offers no way to ask whether a device type has events.
    return;
  }
  thread_ = std::jthread([this](const std::stop_token& stop) { watch(stop); });
}

DeviceLink::Work DeviceLink::start(const std::function<Work(c10d::Backend&)>& collective) {
  const Watchdog::BlindWait connecting(watchdog_, "the start of " + name_);
  Work work = collective(*backend_);
  ++started_;
  return work;
}

void DeviceLink::await(c10d::Work& work, std::int64_t number) {
  const Watchdog::BlindWait waiting(watchdog_, name_);
  work.wait();
  awaited_ = std::max(awaited_, number);
  if (!thread_.joinable()) return;
  std::shared_ptr<c10::Event> event = record();
  const std::scoped_lock lock(mutex_);
  latest_.swap(event);
}

void DeviceLink::abort() {
  // Never destroyed: NCCL's backend would join a thread that, after an error, sleeps for a minute.
  c10::raw::intrusive_ptr::incref(backend_.get());
  const Watchdog::BlindWait aborting(watchdog_, concat("the abort of the collectives on ", device_));
  backend_->abort();
}

bool DeviceLink::is_through() const {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<c10::Event> event = latest_;
  lock.unlock();
  return !event || has_passed(*event);
}

std::shared_ptr<c10::Event> DeviceLink::record() const {
  auto event = std::make_shared<c10::Event>(device_.type());
  event->record(c10::impl::VirtualGuardImpl(device_.type()).getStream(device_));
  return event;
}

bool DeviceLink::has_passed(const c10::Event& event) const {
  try {
    const c10::DeviceGuard own(device_);  // Or CUDA would start a context on device 0.
    return event.query();
  } catch (const c10::Error&) {  // The training thread gets the device's error too.
    return false;
  }
}

void DeviceLink::watch(const std::stop_token& stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  std::shared_ptr<c10::Event> watched;
  std::optional<Watchdog::BlindWait> waiting;
  while (
      !stopped.wait_for(lock, stop, std::chrono::milliseconds(100), [&] { return stop.stop_requested(); })) {
    if (!watched) watched = latest_;
    if (!watched) continue;
    lock.unlock();
    if (!waiting) waiting.emplace(watchdog_, name_);
    const bool passed = has_passed(*watched);
    if (passed) waiting.reset();
    lock.lock();
    if (passed && latest_ == std::exchange(watched, nullptr)) latest_.reset();
  }
}

}  // namespace fulmen::detail
