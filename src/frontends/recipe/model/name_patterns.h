#pragma once

#include <string>
#include <vector>

#include <fulmen/checkpoint/weights.h>

namespace fulmen::detail {

/// The parameters whose names, or whose modules' names, match one of the `patterns`. A `*` stands for any
/// text. Throws if a pattern matches none, and names the `option` then.
std::vector<at::Tensor> parameters_matching(const StateDict& parameters,
                                            const std::vector<std::string>& patterns,
                                            std::string_view option);

}  // namespace fulmen::detail
