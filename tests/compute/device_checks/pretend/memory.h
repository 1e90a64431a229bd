#pragma once

#include <ATen/core/Tensor.h>

namespace pretend {

/// Like CUDA's, it gives a freed block to the next tensor on the same stream at once. A block holds NaNs
/// until it is written to, and again once it is freed.
c10::Allocator& device_allocator();
/// Keeps the tensor's block, once it is freed, until `stream` has done what it has been given by then.
void record_stream(const at::Tensor& tensor, const c10::Stream& stream);

c10::Allocator& pinned_allocator();
bool is_pinned(const void* memory);

/// The same memory as a tensor on the CPU. For a tensor on a device, it does not keep the memory.
at::Tensor on_host(const at::Tensor& tensor);

}  // namespace pretend
