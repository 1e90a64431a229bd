#pragma once

#include <unordered_map>
#include <vector>

#include <ATen/core/Tensor.h>

#include "compute/kernels/interception.h"

namespace fulmen::detail {

/// Notes which of some tensors this thread changes in place. A tensor's version does not show all of that:
/// LibTorch's SGD writes through `data()`, as optimizers that are modelled on it do.
class WriteWatch {
 public:
  explicit WriteWatch(const std::vector<at::Tensor>& tensors);
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;
  ~WriteWatch();

  bool has_changed(const at::Tensor& tensor) const;
  /// For the operators that write.
  static void note_write(const at::Tensor& tensor);

 private:
  std::unordered_map<const void*, std::int64_t> versions_;
  /// By storage.
  std::unordered_map<const void*, bool> written_;
  WriteWatch* outer_;
  Interception interception_;
};

}  // namespace fulmen::detail
