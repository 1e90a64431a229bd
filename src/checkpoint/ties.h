#pragma once

#include <string>
#include <vector>

#include <fulmen/checkpoint/weights.h>

namespace fulmen::detail {

/// The names of each distinct tensor, in the order of their first appearance. Tied weights have several: they
/// are one tensor, or the same view of the same memory.
std::vector<std::vector<std::string>> tied_names(const StateDict& tensors);

}  // namespace fulmen::detail
