#pragma once

#include <mutex>

#include <ATen/CPUGeneratorImpl.h>
#include <c10/util/ScopeExit.h>

namespace fulmen::detail {

/// A state of LibTorch's CPU generator that only one handle uses, so that neither another handle nor the
/// program can change its dropout.
class OwnGenerator {
 public:
  OwnGenerator() : engine_(c10::detail::getNonDeterministicRandom()) {}

  /// LibTorch draws from this state for as long as the result lives.
  auto use() {
    swap();
    return c10::make_scope_exit([this] { swap(); });
  }

 private:
  void swap() {
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::scoped_lock lock(generator.mutex());
    auto* cpu = generator.get<at::CPUGeneratorImpl>();
    cpu->set_engine(std::exchange(engine_, cpu->engine()));
    cpu->set_next_float_normal_sample(std::exchange(next_float_, cpu->next_float_normal_sample()));
    cpu->set_next_double_normal_sample(std::exchange(next_double_, cpu->next_double_normal_sample()));
  }

  at::mt19937 engine_;
  std::optional<float> next_float_;
  std::optional<double> next_double_;
};

}  // namespace fulmen::detail
