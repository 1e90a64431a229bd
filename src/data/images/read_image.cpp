#include <fulmen/images/images.h>

#include "base/core/files.h"
#include "data/images/decoder.h"
#include "data/images/orientation.h"

namespace fulmen {
namespace {

/// Luma as in ITU-R BT.601, with weights that add up to 2^16.
at::Tensor gray_of(const at::Tensor& rgb) {
  const at::Tensor weights = torch::tensor({19595, 38470, 7471}, at::kInt);
  if (rgb.is_floating_point())
    return (rgb.to(at::kDouble) * weights).sum(2, /*keepdim=*/true).div(1 << 16).to(at::kFloat);
  const at::Tensor weighted = rgb.to(at::kInt) * weights;
  return (weighted.sum(2, /*keepdim=*/true) + (1U << 15U)).bitwise_right_shift(16).to(at::kByte);
}

}  // namespace

at::Tensor read_image(const std::filesystem::path& path, const ImageOptions& options) {
  detail::OptionCheck("read_image").at_least(1, "max_pixels", options.max_pixels);
  const auto [pixels, exif] = detail::reading(path, [&] {
    const detail::InputFile file(path);
    const std::string start = file.start();
    if (start.starts_with("\xff\xd8\xff"))
      return detail::decode_jpeg(file.read(0, file.size()), options.max_pixels);
    if (start.starts_with("\x89PNG"))
      return detail::decode_png(file.read(0, file.size()), options.max_pixels, options.deep);
    throw Error(start.empty() ? "it is empty; remove it"
                              : "it holds neither a JPEG nor a PNG image; convert it or remove it");
  });
  at::Tensor rgb = pixels.scalar_type() == at::kByte ? pixels : pixels.to(at::kFloat) / UINT16_MAX;
  if (options.upright) rgb = detail::upright(rgb, exif);
  return (options.mode == ImageMode::gray ? gray_of(rgb) : rgb).permute({2, 0, 1});
}

}  // namespace fulmen
