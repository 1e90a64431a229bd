#include "frontends/solver/solver_stream.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <fulmen/core/error.h>

#include "base/core/messages.h"

namespace fulmen::detail {

void SolverStream::set(const at::Device& device, void* handle) {
  if (!device.is_cuda() && (!device.is_privateuseone() || c10::get_privateuse1_backend() == "tpu")) {
    throw Error("the fit runs on ", device,
                ", and arrays on the device are for CUDA; pass arrays of the host");
  }
  // LibTorch numbers a stream that it has not made by its address.
  auto number = reinterpret_cast<c10::StreamId>(handle);
  constexpr c10::StreamId cuda_legacy = 1;
  constexpr c10::StreamId cuda_per_thread = 2;
  if (device.is_cuda() && number == cuda_per_thread)
    throw Error("the stream is cudaStreamPerThread, which differs between threads; create one of your own");
  if (device.is_cuda() && number == cuda_legacy) number = 0;
  const c10::Stream stream(c10::Stream::UNSAFE, device, number);
  follow(
      stream,
      c10::impl::VirtualGuardImpl(device.type()).getStream(device));  // It throws if there is no such stream.
  theirs_ = stream;
}

c10::Stream SolverStream::ours() const {
  return c10::impl::VirtualGuardImpl(theirs_.value().device_type()).getStream(theirs_.value().device());
}

void SolverStream::follow(const c10::Stream& earlier, const c10::Stream& later) {
  if (earlier == later) return;
  c10::Event done(earlier.device_type());
  done.record(earlier);
  done.block(later);
}

void SolverStream::hand_back() const noexcept {
  try {
    if (theirs_) follow(ours(), *theirs_);
  } catch (...) {  // The device has failed, which its next use reports too.
    report(MessageLevel::warning,
           "the solver's stream cannot wait for this call: " + describe(std::current_exception()));
  }
}

}  // namespace fulmen::detail
