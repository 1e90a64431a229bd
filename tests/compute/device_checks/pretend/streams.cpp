#include "streams.h"

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <thread>
#include <unistd.h>

#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace pretend {
namespace {

using Clock = std::chrono::steady_clock;

thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, device_count> current_lanes{};

/// The side streams are the slower ones, so that work which does not wait for them is too early.
/// PRETEND_LATE_MS sets the collectives' lateness.
Clock::duration lateness(c10::StreamId lane) {
  const char* given = std::getenv("PRETEND_LATE_MS");
  return std::chrono::milliseconds(lane == collectives && given != nullptr ? std::stoi(given)
                                                                           : (lane == compute ? 1 : 4));
}

struct Queue {
  [[noreturn]] void work() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [&] { return !tasks.empty(); });
      auto [start, task] = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      std::this_thread::sleep_until(start);
      std::exception_ptr thrown;
      try {
        std::exchange(task, nullptr)();
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      if (!failure) failure = thrown;
      ++done;
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<Clock::time_point, std::function<void()>>> tasks;
  std::uint64_t given = 0;
  std::uint64_t done = 0;
  std::exception_ptr failure;
};

/// Never destroyed, as its threads never end.
struct Runtime {
  pid_t owner = getpid();
  std::shared_mutex exit;
  std::array<std::array<Queue, lane_count>, device_count> queues;
};

Runtime& runtime() {
  static Runtime* const instance = [] {
    std::atexit([] { runtime().exit.lock(); });
    return new Runtime;
  }();
  return *instance;
}

Queue& queue_of(const c10::Stream& stream) {
  TORCH_CHECK(runtime().owner == getpid(), "Cannot re-initialize the pretend device in a forked subprocess");
  return runtime().queues.at(stream.device_index()).at(stream.id());
}

c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : current_index;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override { current_index = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_index = index_of(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {device_type, std::exchange(current_index, index_of(device))};
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, compute); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return stream_on(device, copies);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    current_lanes.at(stream.device_index()) = stream.id();
    return before;
  }
  bool queryStream(const c10::Stream& stream) const override { return Marker(stream).has_passed(); }
  void synchronizeStream(const c10::Stream& stream) const override { Marker(stream).wait(); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex index,
              c10::EventFlag /*flag*/) const override {
    destroyEvent(std::exchange(*event, new Marker(stream)), index);
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Marker*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    static_cast<Marker*>(event)->block(stream);
  }
  bool queryEvent(void* event) const override { return static_cast<Marker*>(event)->has_passed(); }
  void synchronizeEvent(void* event) const override { static_cast<Marker*>(event)->wait(); }
};

}  // namespace

c10::Stream stream_on(c10::Device device, Lane lane) {
  return c10::Stream(c10::Stream::UNSAFE, {device_type, index_of(device)}, lane);
}

c10::Device current_device() {
  return {device_type, current_index};
}

c10::Stream current_stream(c10::Device device) {
  return stream_on(device, static_cast<Lane>(current_lanes.at(index_of(device))));
}

void enqueue(const c10::Stream& stream, std::function<void()> task) {
  Queue& queue = queue_of(stream);
  const std::scoped_lock lock(queue.mutex);
  if (queue.given++ == 0) std::thread(&Queue::work, &queue).detach();
  queue.tasks.emplace_back(Clock::now() + lateness(stream.id()), std::move(task));
  queue.changed.notify_all();
}

std::shared_lock<std::shared_mutex> hold_off_exit() {
  return std::shared_lock(runtime().exit);
}

Marker::Marker(const c10::Stream& stream)
    : stream_(stream), tasks_([&] {
        const std::scoped_lock lock(queue_of(stream).mutex);
        return queue_of(stream).given;
      }()) {}

bool Marker::has_passed() const {
  const std::scoped_lock lock(queue_of(stream_).mutex);
  return queue_of(stream_).done >= tasks_;
}

void Marker::wait() const {
  Queue& queue = queue_of(stream_);
  std::unique_lock lock(queue.mutex);
  queue.changed.wait(lock, [&] { return queue.done >= tasks_; });
  if (queue.failure) std::rethrow_exception(queue.failure);
}

void Marker::block(const c10::Stream& stream) const {
  if (stream != stream_) enqueue(stream, [copy = *this] { copy.wait(); });
}

}  // namespace pretend

// NOLINTNEXTLINE(*-static-initialization, *-use-anonymous-namespace): this is how LibTorch takes a backend.
C10_REGISTER_GUARD_IMPL(PrivateUse1, pretend::Guard);
