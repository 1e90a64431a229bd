#pragma once

#include <string>

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// An uncompressed PNG of contiguous bytes in the shape [height, width, 1, 3 or 4].
std::string encode_png(const at::Tensor& image);

}  // namespace fulmen::detail
