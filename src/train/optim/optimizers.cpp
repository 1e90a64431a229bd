#include <fulmen/optim/optimizers.h>

namespace fulmen {

torch::optim::Optimizer& Optimizers::operator[](std::size_t index) const {
  if (index >= size()) {
    throw Error("there is no optimizer ", index, "; configure_optimizers has given ", size());
  }
  return *entries_[index].optimizer;
}

Scheduler& Optimizers::scheduler(std::size_t index) const {
  if (index >= size() || !entries_[index].scheduler) {
    throw Error("configure_optimizers has given no scheduler for optimizer ", index);
  }
  return *entries_[index].scheduler;
}

}  // namespace fulmen
