#pragma once

#include <fulmen/devices/accelerator.h>

namespace fulmen::detail {

/// A device with streams, events and pinned memory, such as CUDA's. The host runs ahead of it, so a batch's
/// copy on a stream of its own overlaps the previous step.
class StreamedAccelerator : public Accelerator {
 public:
  using Accelerator::Accelerator;

  at::Tensor transfer(const at::Tensor& tensor, const at::Device& device) override;

 private:
  std::optional<c10::Stream> copies_;
};

}  // namespace fulmen::detail
