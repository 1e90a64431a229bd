#pragma once

#include <cstdint>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/value.h>

#include "base/core/files.h"

// Tensors to and from the memory that files hold. No number from a file can be trusted.
namespace fulmen::detail {

struct TensorView {
  std::int64_t offset = 0;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  at::ScalarType type;
};

void expect_dimensions(std::size_t count);

/// The size of a tensor without gaps. Throws if a size is negative or the product overflows.
std::uint64_t byte_size(const std::vector<std::int64_t>& sizes, at::ScalarType type);

/// Allocates only once the file is known to hold that much.
at::Tensor read_memory(const InputFile& file, std::uint64_t offset, std::uint64_t length);

/// The same, but the bytes are read as they are used. Changing them leaves the file as it is.
at::Tensor map_memory(const InputFile& file, std::uint64_t offset, std::uint64_t length);

/// Throws unless the view lies within `memory`.
at::Tensor view_of(const at::Tensor& memory, const TensorView& view);

/// The same elements in a tensor whose memory holds them as they are: not sparse, conjugated or negated.
at::Tensor plain_tensor(const at::Tensor& tensor);

/// The names of each distinct tensor, in the order of their first appearance. Tied weights have several: they
/// are one tensor, or the same view of the same memory.
std::vector<std::vector<std::string>> tied_names(const StateDict& tensors);

}  // namespace fulmen::detail
