#pragma once

#include "compute/kernels/operands.h"

namespace fulmen::detail {

/// A convolution with 3 by 3 filters at a stride of 1, by Winograd's F(2, 3). Each tile of 2 by 2 results
/// takes 16 multiplications for each pair of channels, in place of 36. It rounds about as much as the plain
/// sum does.
///
/// All tensors have their channels last.
class Winograd {
 public:
  /// Empty unless it is such a convolution, with enough tiles to pay for transforming the filters.
  static std::optional<Winograd> of(const Patches& patches, std::int64_t images, const at::Tensor& weight);

  /// `bias` may be null.
  void forward(const at::Tensor& result, const float* bias) const;
  void backward_to_images(const at::Tensor& result, const at::Tensor& gradient) const;
  void backward_to_weight(const at::Tensor& result, const at::Tensor& gradient) const;

 private:
  Winograd(const Patches& patches, std::int64_t images, at::Tensor weight)
      : patches_(patches), images_(images), weight_(std::move(weight)) {}

  Tiles tiles_of_images() const;
  /// The tiles that a thread takes at a time.
  std::int64_t block_size(std::int64_t tiles) const;
  /// `filters(plane)` has a row for each channel of `from`, and a column for each of `to`.
  template <class Filters>
  void convolve_tiles(const Tiles& to, const Tiles& from, const Filters& filters, const float* bias) const;

  Patches patches_;
  std::int64_t images_;
  at::Tensor weight_;
};

}  // namespace fulmen::detail
