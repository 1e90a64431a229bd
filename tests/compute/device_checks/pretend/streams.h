#pragma once

#include <cstdint>
#include <functional>
#include <shared_mutex>

#include <c10/core/Stream.h>

// A backend library for three devices called "pretend", as a vendor would ship one. Their memory is the
// host's and their kernels are the CPU's, but all else is as on a GPU. docs/devices.md says what that proves.
//
// A stream is a queue with a thread, which starts each task late. So the host runs ahead, and streams
// overtake each other.
namespace pretend {

inline constexpr c10::DeviceType device_type = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex device_count = 3;

/// Each device has one of each.
enum Lane : std::uint8_t { compute, copies, collectives, lane_count };

c10::Stream stream_on(c10::Device device, Lane lane);
/// These are the calling thread's.
c10::Device current_device();
c10::Stream current_stream(c10::Device device);

/// What `task` throws is thrown by every later wait for that stream. It must own no memory of a device.
void enqueue(const c10::Stream& stream, std::function<void()> task);
/// A task holds this while it is in LibTorch, which the process does not tear down meanwhile.
std::shared_lock<std::shared_mutex> hold_off_exit();

/// The end of what a stream had been given when this was made.
class Marker {
 public:
  explicit Marker(const c10::Stream& stream);

  bool has_passed() const;
  void wait() const;
  /// Makes what `stream` gets from now on wait instead of the caller.
  void block(const c10::Stream& stream) const;

 private:
  c10::Stream stream_;
  std::uint64_t tasks_;
};

}  // namespace pretend
