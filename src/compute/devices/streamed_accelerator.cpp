#include "compute/devices/streamed_accelerator.h"

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fulmen::detail {

at::Tensor StreamedAccelerator::transfer(const at::Tensor& tensor, const at::Device& device) {
  if (!tensor.is_cpu() || tensor.layout() != at::kStrided) return tensor.to(device);
  const c10::impl::VirtualGuardImpl streams(type());
  const c10::Stream compute = streams.getStream(device);
  if (!copies_ || copies_->device() != device) copies_ = streams.getStreamFromGlobalPool(device);
  const c10::StreamGuard on_copies(*copies_);
  // `pin_memory` keeps the strides, and cannot write to those of an expanded tensor.
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.clone();
  at::Tensor moved = dense.pin_memory().to(device, /*non_blocking=*/true);
  c10::Event copied(type());
  copied.record(*copies_);
  copied.block(compute);
  moved.record_stream(compute);
  return moved;
}

}  // namespace fulmen::detail
