#pragma once

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

#include <fulmen/devices/accelerator.h>

namespace fulmen::detail {

/// States of LibTorch's generators that only one handle uses, so that neither another handle nor the program
/// can change its dropout, and it changes nothing of theirs.
class OwnGenerators {
 public:
  OwnGenerators() : engine_(c10::detail::getNonDeterministicRandom()) {}

  /// LibTorch draws from these states for as long as the result lives. It has one generator for the whole
  /// process, so a call of another handle on another thread waits until then.
  auto use() {
    std::unique_lock turn(turns());
    swap();
    return c10::make_scope_exit([this, held = std::move(turn)] { swap(); });
  }

  /// Call it once, while they are in use. From here on, the generators of the accelerator's devices are among
  /// them.
  void seed(std::uint64_t seed, Accelerator& accelerator);
  /// Adds, as they are, the generators that have come about since: a TPU has none until a fit starts it.
  void adopt(Accelerator& accelerator) { add_generators(accelerator, std::nullopt); }

 private:
  static std::recursive_mutex& turns();
  void add_generators(Accelerator& accelerator, std::optional<std::uint64_t> seed);
  void swap();

  // The states that are not in force.
  at::mt19937 engine_;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
  std::vector<std::pair<at::Generator, at::Tensor>> of_devices_;
};

}  // namespace fulmen::detail
