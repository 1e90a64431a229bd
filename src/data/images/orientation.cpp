#include "data/images/orientation.h"

namespace fulmen::detail {
namespace {

/// EXIF data is a TIFF file, whose first directory has entries of 12 bytes. 1 means that it is upright.
std::uint64_t orientation_in(std::string_view exif) {
  constexpr std::uint64_t orientation_tag = 0x112;
  const auto number = [&](std::uint64_t at, std::uint64_t size) {
    std::uint64_t value = 0;
    for (std::uint64_t i = 0; i < size && at + size <= exif.size(); ++i) {
      value = (value << 8U) |
              static_cast<unsigned char>(exif[exif.starts_with("MM") ? at + i : at + size - 1 - i]);
    }
    return value;
  };
  const std::uint64_t directory = number(4, 4);
  for (std::uint64_t i = 0; i < number(directory, 2); ++i) {
    const std::uint64_t entry = directory + 2 + (12 * i);
    constexpr std::uint64_t long_type = 4;
    if (number(entry, 2) == orientation_tag)
      return number(entry + 8, number(entry + 2, 2) == long_type ? 4 : 2);
  }
  return 1;
}

}  // namespace

at::Tensor upright(const at::Tensor& pixels, std::string_view exif) {
  switch (orientation_in(exif)) {
    case 2: return pixels.flip(1);
    case 3: return pixels.flip({0, 1});
    case 4: return pixels.flip(0);
    case 5: return pixels.transpose(0, 1).contiguous();
    case 6: return pixels.transpose(0, 1).flip(1).contiguous();
    case 7: return pixels.transpose(0, 1).flip({0, 1}).contiguous();
    case 8: return pixels.transpose(0, 1).flip(0).contiguous();
    default: return pixels;
  }
}

}  // namespace fulmen::detail
