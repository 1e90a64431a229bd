#pragma once

#include <string>
#include <vector>

#include <fulmen/core/value.h>

namespace fulmen::detail {

/// A value as `torch.save` lays it out: a pickle that refers to storages by their place in a list.
struct Pickled {
  std::string bytes;
  /// Each without gaps, and possibly still on a device.
  std::vector<at::Tensor> storages;
};

/// Uses only what `torch.load(weights_only=True)` accepts.
Pickled pickle(const Value& value);

/// A copy whose tensors are its own, and on the CPU. Tensors that were one stay one.
Value deep_copy(Value value);

}  // namespace fulmen::detail
