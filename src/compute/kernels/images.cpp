// Images whose channels are last: max pooling, and the way to the other layout and back.

#include "compute/kernels/routes.h"

namespace fulmen::detail {
namespace {

std::optional<std::tuple<at::Tensor, at::Tensor>> max_pool(const at::Tensor& images, at::IntArrayRef size,
                                                           at::IntArrayRef stride, at::IntArrayRef padding,
                                                           at::IntArrayRef dilation, bool ceil_mode) {
  if (stride.empty()) stride = size;
  const auto has_one_or_two = [](at::IntArrayRef list) { return list.size() == 1 || list.size() == 2; };
  if (!has_floats(images) || !has_channels_last(images) || ceil_mode ||
      !std::ranges::all_of(std::array{size, stride, padding, dilation}, has_one_or_two) ||
      dilation.front() != 1 || dilation.back() != 1) {
    return {};
  }
  const Windows down{images.size(2), size.front(), stride.front(), padding.front()};
  const Windows across{images.size(3), size.back(), stride.back(), padding.back()};
  const std::int64_t pixels = down.extent * across.extent;
  if (!down.is_valid() || !across.is_valid() || pixels > 1 << 24)
    return {};  // A float must hold a pixel's place.

  const std::int64_t channels = images.size(1);
  const std::array sizes = {images.size(0), channels, down.count(), across.count()};
  const at::Tensor greatest = empty_images(sizes);
  const at::Tensor where = at::detail::empty_cpu(sizes, at::kLong, false, channels_last);
  const std::int64_t line_size = sizes[3] * channels;
  auto* const places = where.data_ptr<std::int64_t>();
  in_parallel(sizes[0] * sizes[2], line_size * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t line = first; line < end; ++line) {
      vectorized().max_pool(floats_of(greatest) + (line * line_size), places + (line * line_size),
                            floats_of(images) + (line / sizes[2] * pixels * channels), channels, down, across,
                            line % sizes[2]);
    }
  });
  return std::tuple(greatest, where);
}

/// It clears one image at a time, which is then in the cache.
std::optional<at::Tensor> max_pool_backward(const at::Tensor& gradient, const at::Tensor& images,
                                            at::IntArrayRef /*size*/, at::IntArrayRef /*stride*/,
                                            at::IntArrayRef /*padding*/, at::IntArrayRef /*dilation*/,
                                            bool /*ceil_mode*/, const at::Tensor& where) {
  if (!has_floats(gradient) || !has_floats(images) || !has_channels_last(images) ||
      !has_channels_last(where) || where.scalar_type() != at::kLong || gradient.sizes() != where.sizes() ||
      where.sizes().slice(0, 2) != images.sizes().slice(0, 2)) {
    return {};
  }
  const at::Tensor pooled = gradient.contiguous(channels_last);
  at::Tensor result = empty_images(images.sizes());
  const std::int64_t channels = images.size(1);
  const std::int64_t image_size = images.numel() / images.size(0);
  const std::int64_t pooled_size = pooled.numel() / images.size(0);
  in_parallel(images.size(0), image_size * work_of_an_element, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t n = first; n < end; ++n) {
      float* const image = floats_of(result) + (n * image_size);
      const float* const values = floats_of(pooled) + (n * pooled_size);
      const std::int64_t* const places = where.const_data_ptr<std::int64_t>() + (n * pooled_size);
      std::fill_n(image, image_size, 0.0F);
      for (std::int64_t at = 0; at < pooled_size; at += channels) {
        for (std::int64_t c = 0; c < channels; ++c) {
          if (places[at + c] >= 0) image[(places[at + c] * channels) + c] += values[at + c];
        }
      }
    }
  });
  return result;
}

/// What `flatten` does after a convolution is a transposition of each image.
std::optional<at::Tensor> change_layout(const at::Tensor& images, std::optional<at::MemoryFormat> layout) {
  const bool to_last = layout == channels_last && images.dim() == 4 && images.is_contiguous();
  const bool from_last = layout == at::MemoryFormat::Contiguous && has_channels_last(images);
  if (!has_floats(images) || (!to_last && !from_last) || images.is_neg() || images._is_zerotensor())
    return {};
  at::Tensor result = at::detail::empty_cpu(images.sizes(), at::kFloat, false, layout);
  const std::int64_t channels = images.size(1);
  const std::int64_t pixels = images.size(2) * images.size(3);
  const auto image = [&](const at::Tensor& tensor, std::int64_t n, bool last) {
    return Matrix{floats_of(tensor) + (n * channels * pixels), channels, pixels, last ? 1 : pixels,
                  last ? channels : 1};
  };
  in_parallel(images.size(0), channels * pixels * work_of_an_element,
              [&](std::int64_t first, std::int64_t end) {
                for (std::int64_t n = first; n < end; ++n)
                  vectorized().copy(image(result, n, to_last), image(images, n, from_last));
              });
  return result;
}

}  // namespace

void route_images() {
  route<at::_ops::clone, change_layout>();
  route<at::_ops::max_pool2d_with_indices_backward, max_pool_backward>();
  route<at::_ops::max_pool2d_with_indices, max_pool>();
}

}  // namespace fulmen::detail
