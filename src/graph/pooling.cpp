// Max pooling of images whose channels are last.

#include "graph/routes.h"
#include "graph/vector_kernels.h"

namespace fulmen::detail {
namespace {

constexpr auto channels_last = at::MemoryFormat::ChannelsLast;

bool has_channels_last(const at::Tensor& images) {
  return images.dim() == 4 && images.size(1) > 1 && images.suggest_memory_format() == channels_last && images.is_contiguous(channels_last);
}

/// The windows along the height or the width.
struct Windows {
  std::int64_t extent, size, stride, padding;

  bool is_valid() const { return size > 0 && stride > 0 && padding >= 0 && 2 * padding <= size && size <= extent; }
  std::int64_t count() const { return ((extent + (2 * padding) - size) / stride) + 1; }
  std::int64_t first(std::int64_t window) const { return std::max<std::int64_t>((window * stride) - padding, 0); }
  std::int64_t end(std::int64_t window) const { return std::min((window * stride) - padding + size, extent); }
};

std::optional<std::tuple<at::Tensor, at::Tensor>> max_pool(const at::Tensor& images, at::IntArrayRef size, at::IntArrayRef stride,
                                                           at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  if (stride.empty()) stride = size;
  const auto has_one_or_two = [](at::IntArrayRef list) { return list.size() == 1 || list.size() == 2; };
  if (!has_floats(images) || !has_channels_last(images) || ceil_mode ||
      !std::ranges::all_of(std::array{size, stride, padding, dilation}, has_one_or_two) || dilation.front() != 1 || dilation.back() != 1) {
    return {};
  }
  const Windows down{images.size(2), size.front(), stride.front(), padding.front()};
  const Windows across{images.size(3), size.back(), stride.back(), padding.back()};
  const std::int64_t pixels = down.extent * across.extent;
  if (!down.is_valid() || !across.is_valid() || pixels > 1 << 24) return {};  // A float must hold a pixel's place.

  const std::int64_t channels = images.size(1);
  const std::array sizes = {images.size(0), channels, down.count(), across.count()};
  const at::Tensor greatest = at::detail::empty_cpu(sizes, at::kFloat, false, channels_last);
  const at::Tensor where = at::detail::empty_cpu(sizes, at::kLong, false, channels_last);
  in_parallel(sizes[0] * sizes[2], sizes[3] * channels, [&, values = floats_of(greatest), indices = where.data_ptr<std::int64_t>()](std::int64_t first, std::int64_t end) {
    std::vector<std::int32_t> places;
    for (std::int64_t line = first; line < end; ++line) {
      const float* image = floats_of(images) + (line / sizes[2] * pixels * channels);
      const std::int64_t row = line % sizes[2];
      for (std::int64_t column = 0; column < sizes[3]; ++column) {
        places.clear();
        for (std::int64_t y = down.first(row); y < down.end(row); ++y) {
          for (std::int64_t x = across.first(column); x < across.end(column); ++x) {
            places.push_back(static_cast<std::int32_t>((y * across.extent) + x));
          }
        }
        const std::int64_t at = ((line * sizes[3]) + column) * channels;
        vectorized::max_pool(channels, values + at, indices + at, image, places.data(), std::ssize(places));
      }
    }
  });
  return std::tuple(greatest, where);
}

}  // namespace

void route_pooling(torch::Library& library) {
  route<at::_ops::max_pool2d_with_indices, max_pool>(library);
}

}  // namespace fulmen::detail
