#include "core/random.h"

#include <cstdlib>
#include <mutex>
#include <span>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/types.h>
#include <torch/utils.h>

#include <fulmen/core/seed.h>

namespace fulmen {

void seed_everything(std::uint64_t seed) {
  seed_cpu(seed);
  torch::manual_seed(seed);
}

void seed_cpu(std::uint64_t seed) {
  detail::set_global_random_state(at::detail::createCPUGenerator(seed).get_state());
  std::srand(static_cast<unsigned>(seed));
}

namespace detail {

std::uint64_t mix(std::initializer_list<std::uint64_t> numbers) {
  std::uint64_t state = 0;
  for (const std::uint64_t number : numbers) {  // A round of SplitMix64 for each.
    state += number + 0x9e3779b97f4a7c15U;
    state = (state ^ (state >> 30U)) * 0xbf58476d1ce4e5b9U;
    state = (state ^ (state >> 27U)) * 0x94d049bb133111ebU;
    state ^= state >> 31U;
  }
  return state;
}

std::uint64_t hash_of(std::string_view bytes) {
  std::uint64_t hash = 0;
  for (const unsigned char byte : bytes) hash = mix({hash, byte});
  return hash;
}

at::Tensor permutation(std::int64_t size, std::uint64_t seed) {
  at::Tensor order = torch::arange(size, torch::kLong);
  const std::span items(order.data_ptr<std::int64_t>(), static_cast<std::size_t>(size));
  for (std::size_t left = items.size(); left > 1; --left) {
    std::swap(items[left - 1], items[mix({seed, left}) % left]);
  }
  return order;
}

std::uint64_t global_seed() {
  return at::detail::getDefaultCPUGenerator().current_seed();
}

at::Tensor global_random_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

std::uint64_t global_random_hash() {
  const at::Tensor state = global_random_state();
  return hash_of({static_cast<const char*>(state.const_data_ptr()), state.nbytes()});
}

void set_global_random_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

}  // namespace detail
}  // namespace fulmen
