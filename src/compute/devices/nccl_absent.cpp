#include <fulmen/core/messages.h>

#include "compute/devices/nccl.h"

namespace fulmen::detail {

c10::intrusive_ptr<c10d::Backend> make_nccl(const c10::intrusive_ptr<c10d::Store>& /*store*/, int /*rank*/,
                                            int /*world_size*/) {
  rank_zero_warn(
      "Fulmen was built without a fitting nccl.h, so gradients travel by way of the CPU, which is slow");
  return nullptr;
}

}  // namespace fulmen::detail
