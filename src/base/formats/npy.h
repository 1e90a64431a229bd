#pragma once

#include <string>

#include <ATen/core/Tensor.h>

// NumPy's .npy format: a header, and then the elements.
namespace fulmen::detail {

/// How such a file starts.
inline constexpr std::string_view npy_magic = "\x93NUMPY";

/// The array in the bytes of such a file. It shares their memory if it can.
at::Tensor npy_array(const at::Tensor& memory);

/// What comes before the elements of a contiguous tensor.
std::string npy_header(const at::Tensor& tensor);

}  // namespace fulmen::detail
