#pragma once

#include <c10/util/ThreadLocalDebugInfo.h>

#include "distributed/parallel/batch_norm_of_ranks.h"

namespace fulmen::detail {

/// What an intercepted operator asks of the fit. A process may have two copies of Fulmen, as a solver with a
/// model in C++ does, and only the first can register operators. So those find the fit's own copy through a
/// slot of LibTorch's.
struct Interceptor : c10::DebugInfoBase {
  static c10::DebugInfoKind slot() { return c10::DebugInfoKind::TEST_INFO_2; }
  /// Null outside an `Interception`.
  static Interceptor* current() { return static_cast<Interceptor*>(c10::ThreadLocalDebugInfo::get(slot())); }

  /// Nothing, if the call is to stay on this rank.
  virtual std::optional<at::Tensor> batch_norm(const at::Tensor& input, const BatchNormState& state,
                                               double momentum, double eps) = 0;
  /// Runs `work`, whose batch norms stay on this rank.
  virtual at::Tensor alone(const std::function<at::Tensor()>& work) = 0;
  virtual void note_write(const at::Tensor& tensor) = 0;
};

}  // namespace fulmen::detail
