#include "compute/kernels/winograd.h"

#include "compute/kernels/matrix_product.h"

namespace fulmen::detail {
namespace {

constexpr std::int64_t plane_count = 16;

/// A matrix for each of the 16 values of a transformed tile, with a row for each tile.
class PlaneMemory {
 public:
  // An odd number of cache lines keeps the planes from crowding each other out.
  PlaneMemory(std::int64_t tiles, std::int64_t channels)
      : channels_(channels),
        stride_((at::divup(tiles * channels, 16) | 1) * 16),
        memory_(empty_floats({plane_count, stride_})) {}

  Planes planes(std::int64_t tiles, std::int64_t first = 0) const {
    return {floats_of(memory_) + (first * channels_), tiles, stride_};
  }
  Matrix matrix(std::int64_t plane, std::int64_t tiles) const {
    return {floats_of(memory_) + (plane * stride_), tiles, channels_, channels_};
  }

 private:
  std::int64_t channels_;
  std::int64_t stride_;
  at::Tensor memory_;
};

/// Tiles of 2 by 2 that cover the images.
Tiles tiles_covering(const at::Tensor& images) {
  return {floats_of(images),
          images.size(1),
          images.size(2),
          images.size(3),
          at::divup(images.size(2), 2),
          at::divup(images.size(3), 2)};
}

/// Each filter is one tile.
Tiles tiles_of_filters(const at::Tensor& weight) {
  return {floats_of(weight), weight.size(1), 3, 3, 1, 1};
}

PlaneMemory transformed_filters(const at::Tensor& weight) {
  PlaneMemory filters(weight.size(0), weight.size(1));
  in_parallel(weight.size(0), plane_count * weight.size(1) * work_of_an_element,
              [&](std::int64_t first, std::int64_t end) {
                vectorized().filters_to_planes(filters.planes(end - first, first), tiles_of_filters(weight),
                                               first);
              });
  return filters;
}

}  // namespace

std::optional<Winograd> Winograd::of(const Patches& patches, std::int64_t images, const at::Tensor& weight) {
  constexpr std::int64_t least_channels = 16;
  constexpr std::int64_t least_results = 512;
  const auto fits = [](const Windows& windows) {
    return windows.size == 3 && windows.stride == 1 && windows.count() > 3;
  };
  if (!fits(patches.down) || !fits(patches.across) ||
      std::min(weight.size(0), weight.size(1)) < least_channels ||
      images * patches.down.count() * patches.across.count() < least_results * usable_threads()) {
    return {};
  }
  return Winograd(patches, images, weight);
}

Tiles Winograd::tiles_of_images() const {
  const auto& [images, channels, down, across] = patches_;
  return {images,
          channels,
          down.extent,
          across.extent,
          at::divup(down.count(), 2),
          at::divup(across.count(), 2),
          down.padding,
          across.padding};
}

// A block's planes should stay in the second cache, but have enough rows to pay for reading the filters.
std::int64_t Winograd::block_size(std::int64_t tiles) const {
  constexpr std::int64_t cached_floats = 1 << 16;
  const std::int64_t channels = weight_.size(0) + weight_.size(1);
  const std::int64_t most =
      std::max({cached_floats / plane_count / channels, channels / 4, std::int64_t{24}});
  const std::int64_t blocks = at::divup(tiles, most * usable_threads()) * usable_threads();
  return at::divup(tiles, blocks * 6) * 6;
}

template <class Filters>
void Winograd::convolve_tiles(const Tiles& to, const Tiles& from, const Filters& filters,
                              const float* bias) const {
  const std::int64_t tiles = images_ * to.down * to.across;
  const std::int64_t size = block_size(tiles);
  in_parallel(
      at::divup(tiles, size), size * weight_.numel(), [&](std::int64_t first_block, std::int64_t end_block) {
        const PlaneMemory inputs(size, from.channels);
        const PlaneMemory results(size, to.channels);
        for (std::int64_t first = first_block * size; first < std::min(end_block * size, tiles);
             first += size) {
          const std::int64_t count = std::min(size, tiles - first);
          vectorized().images_to_planes(inputs.planes(count), from, first);
          for (std::int64_t plane = 0; plane < plane_count; ++plane)
            own_product(results.matrix(plane, count), {}, inputs.matrix(plane, count), filters(plane));
          vectorized().results_from_planes(results.planes(count), to, first, bias);
        }
      });
}

void Winograd::forward(const at::Tensor& result, const float* bias) const {
  const PlaneMemory filters = transformed_filters(weight_);
  const PlaneMemory transposed(weight_.size(1), weight_.size(0));
  const auto of_plane = [&](std::int64_t plane) { return transposed.matrix(plane, weight_.size(1)); };
  in_parallel(plane_count, weight_.numel(), [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t plane = first; plane < end; ++plane)
      vectorized().copy(of_plane(plane), filters.matrix(plane, weight_.size(0)).t());
  });
  convolve_tiles(tiles_covering(result), tiles_of_images(), of_plane, bias);
}

// That is a convolution with the mirrored filters, whose first and last planes have changed places.
void Winograd::backward_to_images(const at::Tensor& result, const at::Tensor& gradient) const {
  const PlaneMemory filters = transformed_filters(weight_);
  const auto mirrored = [&](std::int64_t plane) {
    constexpr std::array<std::int64_t, 4> other = {3, 1, 2, 0};
    return filters.matrix((4 * other.at(plane / 4)) + other.at(plane % 4), weight_.size(0));
  };
  const Tiles to = tiles_covering(result);
  const Tiles from{
      floats_of(gradient), gradient.size(1),          gradient.size(2),           gradient.size(3), to.down,
      to.across,           2 - patches_.down.padding, 2 - patches_.across.padding};
  convolve_tiles(to, from, mirrored, nullptr);
}

void Winograd::backward_to_weight(const at::Tensor& result, const at::Tensor& gradient) const {
  const Tiles of_gradient = tiles_covering(gradient);
  const std::int64_t tiles = images_ * of_gradient.down * of_gradient.across;
  const std::int64_t outputs = weight_.size(0);
  const std::int64_t size = block_size(tiles);
  const std::int64_t share = at::divup(tiles, size * usable_threads()) * size;
  // Each thread adds up its own tiles.
  const std::int64_t parts = at::divup(tiles, share);
  const at::Tensor of_parts = parts > 1 ? empty_floats({parts, result.numel()}) : result;
  in_parallel(parts, share * weight_.numel(), [&](std::int64_t first_part, std::int64_t end_part) {
    const PlaneMemory inputs(size, weight_.size(1));
    const PlaneMemory gradients(size, outputs);
    const PlaneMemory sums(outputs, weight_.size(1));
    for (std::int64_t part = first_part; part < end_part; ++part) {
      for (std::int64_t first = part * share; first < std::min((part + 1) * share, tiles); first += size) {
        const std::int64_t count = std::min(size, tiles - first);
        vectorized().images_to_planes(inputs.planes(count), tiles_of_images(), first);
        vectorized().gradients_to_planes(gradients.planes(count), of_gradient, first);
        for (std::int64_t plane = 0; plane < plane_count; ++plane) {
          const Matrix sum = sums.matrix(plane, outputs);
          own_product(sum, first > part * share ? sum : Matrix(), gradients.matrix(plane, count).t(),
                      inputs.matrix(plane, count));
        }
      }
      Tiles filters = tiles_of_filters(weight_);
      filters.images = floats_of(of_parts) + (part * result.numel());
      vectorized().filters_from_planes(sums.planes(outputs), filters, 0, nullptr);
    }
  });
  if (parts > 1) vectorized().sum_rows(floats_of(result), matrix_of(of_parts));
}

}  // namespace fulmen::detail
