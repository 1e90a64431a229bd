#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ThreadLocalDebugInfo.h>

namespace fulmen::detail {

/// While it lives, this thread's batch norms reach the other ranks, and a `WriteWatch` sees its writes.
class Interception {
 public:
  Interception();

 private:
  c10::impl::IncludeDispatchKeyGuard keys_;
  c10::DebugInfoGuard interceptor_;
};

}  // namespace fulmen::detail
