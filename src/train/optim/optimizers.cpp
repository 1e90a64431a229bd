#include <fulmen/optim/optimizers.h>

namespace fulmen {

torch::optim::Optimizer& Optimizers::operator[](std::size_t index) const {
  if (index >= size()) {
    throw Error("there is no optimizer ", index, "; configure_optimizers has given ", size());
  }
  return *entries_[index].optimizer;
}

Scheduler& Optimizers::scheduler(std::size_t index, std::size_t which) const {
  if (index >= size() || which >= entries_[index].schedules.size()) {
    throw Error("configure_optimizers has given no scheduler ", which > 0 ? detail::concat(which, ' ') : "",
                "for optimizer ", index);
  }
  return *entries_[index].schedules[which].scheduler;
}

}  // namespace fulmen
