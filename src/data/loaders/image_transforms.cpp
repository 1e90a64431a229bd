#include <cmath>

#include <torch/types.h>

#include <fulmen/data/image_transforms.h>

#include "base/core/text.h"

// The random ones draw what torchvision's draw, in the same order, so a test can compare them seed for seed.
namespace fulmen::image_transforms {
namespace {

using detail::concat;
using detail::OptionCheck;
using detail::tensor_text;

Size size_of(const char* transform, const at::Tensor& image) {
  if (!image.defined() || image.dim() < 3 || image.numel() == 0) {
    throw Error(transform, ": the image is ", tensor_text(image),
                "; it needs channels, a height and a width, in that order");
  }
  return {image.size(-2), image.size(-1)};
}

/// Halves go to the even number, as in Python.
std::int64_t rounded(double number) {
  return std::llrint(number);
}

std::int64_t draw_below(std::int64_t end, const at::Generator& generator) {
  return torch::randint(end, {}, generator, at::kLong).item<std::int64_t>();
}

at::Tensor draw_between(double least, double most, const at::Generator& generator) {
  return torch::empty({1}, at::kFloat).uniform_(least, most, generator);
}

bool happens(const char* transform, double p, const at::Generator& generator) {
  OptionCheck(transform).within_unit("p", p);
  return torch::rand({1}, generator, at::kFloat).item<float>() < static_cast<float>(p);
}

at::Tensor crop(const at::Tensor& image, std::int64_t top, std::int64_t left, Size size) {
  return image.narrow(-2, top, size.height).narrow(-1, left, size.width);
}

at::Tensor interpolated(const at::Tensor& images, at::IntArrayRef size, Interpolation interpolation) {
  if (interpolation == Interpolation::bilinear)
    return at::_upsample_bilinear2d_aa(images, size, /*align_corners=*/false);
  if (interpolation == Interpolation::bicubic)
    return at::_upsample_bicubic2d_aa(images, size, /*align_corners=*/false);
  return interpolation == Interpolation::nearest ? at::upsample_nearest2d(images, size)
                                                 : at::_upsample_nearest_exact2d(images, size);
}

}  // namespace

Size::Size(std::int64_t rows, std::int64_t columns) : height(rows), width(columns) {
  if (rows < 1 || columns < 1)
    throw Error("an image's size is ", rows, " by ", columns, "; both must be at least 1");
}

at::Tensor resize(const at::Tensor& image, Size size, Interpolation interpolation) {
  const Size old = size_of("resize", image);
  if (old.height == size.height && old.width == size.width) return image;
  at::Tensor images = image.reshape({-1, image.size(-3), old.height, old.width});
  // The fast kernels want the channels last in memory, which they tell by all four strides.
  if (images.stride(1) == 1)
    images = images.to(images.options(), false, false, at::MemoryFormat::ChannelsLast);
  const at::ScalarType type = image.scalar_type();
  const bool has_kernel = type == at::kFloat || type == at::kDouble || (type == at::kByte && image.is_cpu());
  at::Tensor resized =
      interpolated(has_kernel ? images : images.to(at::kFloat), {size.height, size.width}, interpolation);
  if (!has_kernel && !image.is_floating_point())
    resized = (type == at::kByte ? resized.clamp(0, 255) : resized).round();
  at::DimVector shape(image.sizes().slice(0, image.dim() - 2));
  shape.append({size.height, size.width});
  return resized.to(type).reshape(shape);
}

at::Tensor resize(const at::Tensor& image, std::int64_t shorter_side, Interpolation interpolation) {
  const Size old = size_of("resize", image);
  const Size least(shorter_side);
  const std::int64_t shorter = std::min(old.height, old.width);
  constexpr double most_pixels = 1e8;
  const double scale = static_cast<double>(shorter_side) / static_cast<double>(shorter);
  if (scale > 1 && scale * scale * static_cast<double>(old.height * old.width) > most_pixels) {
    throw Error("resize: a shorter side of ", shorter_side, " would take ", tensor_text(image),
                " past the limit of 100 million pixels; crop it first");
  }
  return resize(image, {least.height * old.height / shorter, least.width * old.width / shorter},
                interpolation);
}

at::Tensor center_crop(const at::Tensor& image, Size size) {
  const Size old = size_of("center_crop", image);
  const std::int64_t rows = std::max<std::int64_t>(size.height - old.height, 0);
  const std::int64_t columns = std::max<std::int64_t>(size.width - old.width, 0);
  const at::Tensor padded =
      rows + columns > 0
          ? at::constant_pad_nd(image, {columns / 2, (columns + 1) / 2, rows / 2, (rows + 1) / 2})
          : image;
  const auto half = [](std::int64_t spare) { return rounded(static_cast<double>(spare) / 2); };
  return crop(padded, half(padded.size(-2) - size.height), half(padded.size(-1) - size.width), size);
}

at::Tensor random_crop(const at::Tensor& image, Size size, const at::Generator& generator, Count padding) {
  const Size old = size_of("random_crop", image);
  OptionCheck("random_crop").at_least(0, "padding", padding);
  const std::int64_t spare_rows = old.height + (2 * padding) - size.height;
  const std::int64_t spare_columns = old.width + (2 * padding) - size.width;
  if (spare_rows < 0 || spare_columns < 0) {
    throw Error("random_crop: ", tensor_text(image), " has no part of ", size.height, " by ", size.width,
                "; resize it first, or add padding");
  }
  const std::int64_t top = spare_rows > 0 ? draw_below(spare_rows + 1, generator) : 0;
  const std::int64_t left = spare_columns > 0 ? draw_below(spare_columns + 1, generator) : 0;
  return crop(padding > 0 ? at::constant_pad_nd(image, {padding, padding, padding, padding}) : image, top,
              left, size);
}

at::Tensor random_resized_crop(const at::Tensor& image, Size size, const at::Generator& generator,
                               const RandomResizedCropOptions& options) {
  constexpr int attempts = 10;
  const Size old = size_of("random_resized_crop", image);
  for (const auto& [name, range] : {std::pair("ratio", options.ratio), {"scale", options.scale}}) {
    OptionCheck("random_resized_crop")
        .that(range[0] >= 0 && range[0] <= range[1] && range[1] > 0 && std::isfinite(range[1]), name,
              detail::join(range), "the least and the greatest of some positive numbers");
  }
  OptionCheck("random_resized_crop").above_zero("the least ratio", options.ratio[0]);
  const auto height = static_cast<double>(old.height);
  const auto width = static_cast<double>(old.width);
  const auto log_ratio = [&](int end) { return std::log(static_cast<float>(options.ratio.at(end))); };
  for (int attempt = 0; attempt < attempts; ++attempt) {
    const double area =
        height * width * draw_between(options.scale[0], options.scale[1], generator).item<double>();
    const auto ratio = draw_between(log_ratio(0), log_ratio(1), generator).exp().item<double>();
    const std::int64_t rows = rounded(std::sqrt(area / ratio));
    const std::int64_t columns = rounded(std::sqrt(area * ratio));
    if (rows < 1 || rows > old.height || columns < 1 || columns > old.width) continue;
    const std::int64_t top = draw_below(old.height - rows + 1, generator);
    const std::int64_t left = draw_below(old.width - columns + 1, generator);
    return resize(crop(image, top, left, {rows, columns}), size, options.interpolation);
  }
  // The largest part in the middle whose ratio is allowed.
  const Size part(std::clamp<std::int64_t>(rounded(width / options.ratio[0]), 1, old.height),
                  std::clamp<std::int64_t>(rounded(height * options.ratio[1]), 1, old.width));
  return resize(crop(image, (old.height - part.height) / 2, (old.width - part.width) / 2, part), size,
                options.interpolation);
}

at::Tensor horizontal_flip(const at::Tensor& image) {
  size_of("horizontal_flip", image);
  return image.flip(-1);
}

at::Tensor vertical_flip(const at::Tensor& image) {
  size_of("vertical_flip", image);
  return image.flip(-2);
}

at::Tensor random_horizontal_flip(const at::Tensor& image, const at::Generator& generator, double p) {
  return happens("random_horizontal_flip", p, generator) ? horizontal_flip(image) : image;
}

at::Tensor random_vertical_flip(const at::Tensor& image, const at::Generator& generator, double p) {
  return happens("random_vertical_flip", p, generator) ? vertical_flip(image) : image;
}

at::Tensor to_float(const at::Tensor& image) {
  size_of("to_float", image);
  if (image.is_floating_point()) return image.to(at::kFloat);
  if (image.scalar_type() != at::kByte) {
    throw Error("to_float: the image is ", tensor_text(image),
                ", which does not say what white is; divide it yourself");
  }
  return image.contiguous().to(at::kFloat).mul_(1.0 / 255);
}

at::Tensor normalize(const at::Tensor& image, const std::vector<double>& mean,
                     const std::vector<double>& std) {
  size_of("normalize", image);
  if (!image.is_floating_point())
    throw Error("normalize: the image is ", tensor_text(image), "; call to_float first");
  const auto by_channel = [&](const char* name, const std::vector<double>& values) {
    if (values.size() != 1 && std::ssize(values) != image.size(-3)) {
      throw Error("normalize: ", name, " has ", values.size(), " values, and the image is ",
                  tensor_text(image), "; give one, or one for each channel");
    }
    return torch::tensor(values, image.options()).view({-1, 1, 1});
  };
  for (const double value : std) OptionCheck("normalize").above_zero("std", value);
  return image.sub(by_channel("mean", mean)).div_(by_channel("std", std));
}

}  // namespace fulmen::image_transforms
