#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include "compute/kernels/kernel_choice.h"

namespace fulmen::detail {

/// While it lives, this thread's operators go to Fulmen's kernels wherever those are faster. Other threads,
/// and this one afterwards, have LibTorch as it was.
class KernelScope {
 public:
  explicit KernelScope(KernelChoice wanted);
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope();

 private:
  KernelChoice outer_;
  c10::impl::IncludeDispatchKeyGuard keys_;
};

/// A thread that includes these keys has its batch norms synchronized, and its writes watched.
c10::DispatchKeySet intercepting_keys();

}  // namespace fulmen::detail
