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
};

/// The tensor whose device and type are those of the module: its first floating-point one. It may be
/// undefined.
at::Tensor leading_tensor(const torch::nn::Module& module);

/// Where a call runs: as `leader` is, or else as the first floating-point input is, or else as `exported`.
Target target_of(const at::Tensor& leader, const std::vector<at::Tensor>& inputs, const Target& exported);

/// A device, or one of the type's extremes, as masks have them. Other constants stay as they are.
c10::IValue retargeted(const c10::IValue& constant, const Target& from, const Target& to);
at::Tensor retargeted(const at::Tensor& constant, const Target& from, const Target& to);

void retarget(Graph& graph, const Target& from, const Target& to);

}  // namespace fulmen::detail
