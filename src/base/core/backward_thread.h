#pragma once

#include <c10/core/AutogradState.h>

namespace fulmen::detail {

/// While one lives, this thread runs its own backward passes. Otherwise LibTorch hands them to a thread for
/// the device, which it has only if the device's backend was loaded before the process's first backward pass.
class BackwardOnThisThread {
 public:
  BackwardOnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(false); }
  BackwardOnThisThread(const BackwardOnThisThread&) = delete;
  BackwardOnThisThread& operator=(const BackwardOnThisThread&) = delete;
  ~BackwardOnThisThread() { c10::AutogradState::get_tls_state().set_multithreading_enabled(had_threads_); }

 private:
  bool had_threads_ = c10::AutogradState::get_tls_state().get_multithreading_enabled();
};

}  // namespace fulmen::detail
