#ifndef USE_C10D_NCCL
#define USE_C10D_NCCL
#endif
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "compute/devices/nccl.h"

namespace fulmen::detail {

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                            int world_size) {
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  // Its own limit would abort the process, and covers neither the set-up nor a process that is suspended.
  // `DeviceLink` keeps the time.
  options->timeout = std::chrono::days(365);
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rank, world_size, options);
}

}  // namespace fulmen::detail
