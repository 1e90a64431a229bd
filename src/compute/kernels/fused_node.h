#pragma once

#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include "compute/kernels/routes.h"

// What the operators need that bring an autograd node of their own.
namespace fulmen::detail {

/// Dense, on the CPU, and with no lazy negation or tangent to take care of.
inline bool is_ordinary(const at::Tensor& tensor) {
  using enum c10::DispatchKey;
  return tensor.key_set() == c10::DispatchKeySet({CPU, ADInplaceOrView, AutogradCPU, AutocastCPU}) &&
         !torch::autograd::isFwGradDefined(tensor);
}

inline bool has_ordinary_floats(const at::Tensor& tensor) {
  return has_floats(tensor) && is_ordinary(tensor);
}

/// LibTorch's releases differ in the pointer by which they hold a node.
template <class Kind, class... Arguments>
auto make_node(const Arguments&... arguments) {
  if constexpr (std::derived_from<Kind, c10::intrusive_ptr_target>) {
    return c10::make_intrusive<Kind>(arguments...);
  } else {
    return std::shared_ptr<Kind>(new Kind(arguments...), [](auto* node) { deleteNode(node); });
  }
}

}  // namespace fulmen::detail
