#pragma once

#include <c10/core/Stream.h>
#include <c10/util/ScopeExit.h>

#include "frontends/solver/solver_array.h"

namespace fulmen::detail {

/// The stream on which a solver works with its arrays on the device, if it has named one.
class SolverStream {
 public:
  /// `handle` is the vendor's own, such as a `cudaStream_t`.
  void set(const at::Device& device, void* handle);
  ArrayDevice device() const { return theirs_ ? ArrayDevice(theirs_->device()) : std::nullopt; }

  /// What this thread queues while the result lives comes after the solver's work so far, and before its
  /// next. The host waits for neither.
  auto order() const {
    if (theirs_) follow(*theirs_, ours());
    return c10::make_scope_exit([this] { hand_back(); });
  }

 private:
  c10::Stream ours() const;
  static void follow(const c10::Stream& earlier, const c10::Stream& later);
  void hand_back() const noexcept;

  std::optional<c10::Stream> theirs_;
};

}  // namespace fulmen::detail
