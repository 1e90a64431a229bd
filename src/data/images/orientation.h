#pragma once

#include <string_view>

#include <ATen/core/Tensor.h>

namespace fulmen::detail {

/// Turns pixels by row, column and channel as the `exif` data says. Like a viewer, it ignores what is
/// damaged.
at::Tensor upright(const at::Tensor& pixels, std::string_view exif);

}  // namespace fulmen::detail
