#pragma once

#include <set>
#include <string>

#include <torch/nn/module.h>

namespace fulmen::detail {

/// What a module from Python says of its own buffers, and LibTorch's modules have no way to say.
struct BufferRules {
  /// Whether the module computes with them in any type and layout, so that they need follow neither a
  /// narrower `precision` nor `channels_last`.
  bool keeps_buffers_as_they_are = false;
  /// The names of those that are no part of the `state_dict`. A checkpoint holds them apart.
  std::set<std::string> local_buffers;
};

inline const BufferRules& buffer_rules_of(const torch::nn::Module& module) {
  static const BufferRules usual;
  const auto* own = dynamic_cast<const BufferRules*>(&module);
  return own != nullptr ? *own : usual;
}

}  // namespace fulmen::detail
