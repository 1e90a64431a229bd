#include "frontends/solver/own_generators.h"

#include "base/core/random.h"

namespace fulmen::detail {

std::recursive_mutex& OwnGenerators::turns() {
  static std::recursive_mutex mutex;
  return mutex;
}

void OwnGenerators::seed(std::uint64_t seed, Accelerator& accelerator) {
  set_global_seed(seed);
  add_generators(accelerator, seed);
}

void OwnGenerators::add_generators(Accelerator& accelerator, std::optional<std::uint64_t> seed) {
  for (int index = 0; index < accelerator.auto_device_count(); ++index) {
    auto generator = accelerator.generator({accelerator.type(), static_cast<c10::DeviceIndex>(index)});
    const auto is_it = [&](const auto& entry) { return entry.first == generator; };
    if (!generator || std::ranges::any_of(of_devices_, is_it)) continue;
    const std::scoped_lock lock(generator->mutex());
    of_devices_.emplace_back(*generator, generator->get_state());
    if (seed) generator->set_current_seed(*seed);
  }
}

void OwnGenerators::swap() {
  for (auto& [generator, state] : of_devices_) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(std::exchange(state, generator.get_state()));
  }
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  cpu->set_engine(std::exchange(engine_, cpu->engine()));
  cpu->set_next_float_normal_sample(std::exchange(next_float_, cpu->next_float_normal_sample()));
  cpu->set_next_double_normal_sample(std::exchange(next_double_, cpu->next_double_normal_sample()));
}

}  // namespace fulmen::detail
