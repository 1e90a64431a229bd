#pragma once

#include <functional>
#include <vector>

#include <ATen/core/Tensor.h>

// Changes of a tensor's type that lose no more than its last digits.
namespace fulmen::detail {

/// Whether it is a floating-point type of more than one byte.
inline bool is_computable_float(at::ScalarType type) {
  return at::isFloatingType(type) && c10::elementSize(type) > 1;
}

/// The largest finite number of a floating-point type.
double largest_of(at::ScalarType type);

/// The type that a tensor of type `own` has in a model of the floating-point type `real`. A complex one
/// follows to float32 and float64 only, as LibTorch hardly computes with any other.
at::ScalarType type_following(at::ScalarType own, at::ScalarType real);

/// `tensor.to(type)`, except that the extremes of its own type, which masks have, become those of the new
/// one.
at::Tensor keeping_extremes(const at::Tensor& tensor, at::ScalarType type);

/// A value that would overflow in `type`, or that is not exact there although one of the two types is for
/// whole numbers. It is undefined if there is none.
at::Tensor first_spoilt_value(const at::Tensor& tensor, at::ScalarType type);

/// Whether two shapes differ by dimensions of size 1 at most, as [8] and [8, 1] do.
bool same_but_for_ones(at::IntArrayRef a, at::IntArrayRef b);

/// Gives each tensor the data that `convert` makes of it. Tensors that overlap in memory, such as a weight
/// and its transpose, still do afterwards: `convert` gets the memory that they span, as one row.
void convert_in_place(const std::vector<at::Tensor>& tensors,
                      const std::function<at::Tensor(const at::Tensor&)>& convert);

/// The distinct tensors, in sets of those whose memory overlaps.
std::vector<std::vector<at::Tensor>> overlapping_sets(const std::vector<at::Tensor>& tensors);

}  // namespace fulmen::detail
