#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <fulmen/core/options.h>

// Transforms of images, with the names and the results of torchvision.transforms.v2. An image's last
// dimensions are its channels, its height and its width. A result may share the image's memory. Give the
// random ones the generator that `transform_loader` or `dataset_loader` passes with the sample, so that a
// resume is exact.
namespace fulmen::image_transforms {

/// `{height, width}`, or one number for a square.
struct Size {
  /// A square, or a rectangle.
  Size(std::int64_t side) : Size(side, side) {}
  Size(std::int64_t rows, std::int64_t columns);

  /// These are in pixels.
  std::int64_t height;
  std::int64_t width;
};

enum class Interpolation : std::uint8_t {
  /// Linear in each direction, with antialiasing.
  bilinear,
  /// Cubic in each direction, with antialiasing.
  bicubic,
  /// The nearest pixel, as torchvision's `NEAREST` picks it.
  nearest,
  /// The nearest pixel, as Pillow picks it.
  nearest_exact,
};

struct RandomResizedCropOptions {
  /// How the part is resized: `bilinear`, `bicubic`, `nearest` or `nearest_exact`.
  Interpolation interpolation = Interpolation::bilinear;
  /// The least and the greatest width of the part, over its height.
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};
  /// The least and the greatest share of the image's area.
  std::array<double, 2> scale = {0.08, 1};
};

/// With antialiasing. One number is the length of the shorter side, and the image keeps its proportions.
at::Tensor resize(const at::Tensor& image, Size size, Interpolation interpolation = Interpolation::bilinear);
at::Tensor resize(const at::Tensor& image, std::int64_t shorter_side,
                  Interpolation interpolation = Interpolation::bilinear);

/// An image that is too small is padded with zeros.
at::Tensor center_crop(const at::Tensor& image, Size size);
/// It first adds `padding` zeros on each side.
at::Tensor random_crop(const at::Tensor& image, Size size, const at::Generator& generator, Count padding = 0);
/// Cuts out a part of random area and shape, and resizes that.
at::Tensor random_resized_crop(const at::Tensor& image, Size size, const at::Generator& generator,
                               const RandomResizedCropOptions& options = {});

/// Swaps left and right.
at::Tensor horizontal_flip(const at::Tensor& image);
/// Swaps top and bottom.
at::Tensor vertical_flip(const at::Tensor& image);
/// These flip with the probability `p`.
at::Tensor random_horizontal_flip(const at::Tensor& image, const at::Generator& generator, double p = 0.5);
at::Tensor random_vertical_flip(const at::Tensor& image, const at::Generator& generator, double p = 0.5);

/// Bytes as float32 from 0 to 1, as from `ToDtype(torch.float32, scale=True)`. Floats are not scaled.
at::Tensor to_float(const at::Tensor& image);
/// `(image - mean) / std` of a floating-point image, with one value of each for all channels, or one for
/// each.
at::Tensor normalize(const at::Tensor& image, const std::vector<double>& mean,
                     const std::vector<double>& std);

}  // namespace fulmen::image_transforms
