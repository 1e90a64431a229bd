// Dropout's masks. They are LibTorch's own, bit for bit, and leave its generator in the same state.
#include <cmath>

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/bernoulli_native.h>

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

void draw_mask(const at::Tensor& mask, double probability, at::CPUGeneratorImpl& generator) {
  constexpr std::int64_t words = at::MERSENNE_STATE_N;
  const auto limit = static_cast<std::uint64_t>(std::ceil(std::ldexp(probability, 53)));
  auto* const results = mask.data_ptr<float>();
  const std::scoped_lock lock(generator.mutex_);
  at::mt19937 engine = generator.engine();
  at::mt19937_data_pod data = engine.data();
  // The word before the state is the last of the one before, for a draw that begins there.
  std::array<std::uint32_t, 1 + (2 * words)> memory{};
  std::uint32_t* const state = &memory[1];
  std::ranges::copy(data.state_, state);
  std::int64_t next = words - (data.left_ - 1);
  for (std::int64_t done = 0; done < mask.numel();) {
    if (next + 2 > words) {
      memory.front() = state[words - 1];
      vectorized().twist(state);
      next -= words;
    }
    const std::int64_t count = std::min(mask.numel() - done, (words - next) / 2);
    vectorized().draw_bernoulli(count, results + done, state + next, limit);
    done += count;
    next += 2 * count;
  }
  std::copy_n(state, words, data.state_.begin());
  data.next_ = static_cast<std::uint32_t>(next);
  data.left_ = static_cast<int>(words - next + 1);
  engine.set_data(data);
  generator.set_engine(engine);
}

/// Some builds of LibTorch leave the drawing to MKL, in another way.
bool draws_as_libtorch() {
  const std::array generators = {at::detail::createCPUGenerator(1), at::detail::createCPUGenerator(1)};
  at::Tensor theirs = empty_floats({1000});
  const at::Tensor ours = empty_floats({1000});
  at::native::bernoulli_(theirs, 0.4, generators[0]);
  draw_mask(ours, 0.4, *generators[1].get<at::CPUGeneratorImpl>());
  return std::equal(floats_of(ours), floats_of(ours) + ours.numel(), floats_of(theirs));
}

at::Tensor* bernoulli(at::Tensor& mask, double probability, const std::optional<at::Generator>& generator) {
  constexpr std::int64_t least_size = 256;  // Fewer would not pay for the copies of the state.
  const bool is_probability = probability >= 0 && probability <= 1;
  if (!has_floats(mask) || mask.numel() < least_size || !mask.is_non_overlapping_and_dense() || generator ||
      !is_probability) {
    return nullptr;
  }
  static const bool is_alike = draws_as_libtorch();
  if (!is_alike) return nullptr;
  draw_mask(mask, probability, *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>());
  return &mask;
}

}  // namespace

void route_bernoulli() {
  route<at::_ops::bernoulli__float, bernoulli>();
}

}  // namespace fulmen::detail
