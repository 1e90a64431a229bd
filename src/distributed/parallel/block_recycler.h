#pragma once

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// Gives the memory of a gradient that has gone into a bucket to the next tensor of that size on the CPU.
///
/// glibc often cannot use a freed block for another of the same size, as aligning it asks for a little more.
/// Gradients that come and go would then take as much memory as if they had stayed.
class BlockRecycler {
 public:
  BlockRecycler() = default;
  BlockRecycler(const BlockRecycler&) = delete;
  BlockRecycler& operator=(const BlockRecycler&) = delete;
  ~BlockRecycler();

  /// Between these two, it stands before LibTorch's allocator for the CPU.
  void start();
  void stop();

  /// Leaves `tensor` undefined.
  void recycle(at::Tensor& tensor);

 private:
  bool has_blocks_ = false;
  bool is_started_ = false;
};

}  // namespace fulmen::detail
