#pragma once

#include <torch/nn/module.h>

#include "compute/exported/graph.h"

// An export fixes the device and the floating-point type that the model had. This makes them follow the
// module.
namespace fulmen::detail {

struct Target {
  at::Device device = at::kCPU;
  at::ScalarType type = at::kFloat;

  bool operator==(const Target&) const = default;
  bool is_narrower_than(const Target& other) const {
    return c10::elementSize(type) < c10::elementSize(other.type);
  }
  Target no_narrower_than(const Target& other) const {
    return {device, is_narrower_than(other) ? other.type : type};
  }
};

/// The tensor whose device and type are those of the module: its first floating-point one, or else its first
/// complex one. It may be undefined.
at::Tensor leading_tensor(const torch::nn::Module& module);

/// Where a call runs: as `leader` is, or else as the first floating-point input is, or else as `exported`.
Target target_of(const at::Tensor& leader, const std::vector<at::Tensor>& inputs, const Target& exported);

/// The export's type, or its complex twin. Other types stay as they are.
at::ScalarType retargeted(at::ScalarType type, const Target& from, const Target& to);
/// A device, or one of the type's extremes, as masks have them. Other constants stay as they are.
c10::IValue retargeted(const c10::IValue& constant, const Target& from, const Target& to);
at::Tensor retargeted(const at::Tensor& constant, const Target& from, const Target& to);

/// A type that the graph names is never narrowed: `to(torch.float32)` and `to(x.dtype)` look the same in a
/// file. So values stay exact until they meet a weight, where `call_operator` converts them.
void retarget(Graph& graph, const Target& from, const Target& to);

}  // namespace fulmen::detail
