#include <png.h>

#include <c10/util/ScopeExit.h>

#include "data/images/decoder.h"

namespace fulmen::detail {
namespace {

void fail_png(png_structp png, png_const_charp message) {
  static_cast<DecoderErrors*>(png_get_error_ptr(png))->fail(message);
}

void take_png_bytes(png_structp png, png_bytep into, std::size_t count) {
  auto& left = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > left.size()) png_error(png, "it is cut short");
  left.remove_prefix(left.copy(reinterpret_cast<char*>(into), count));
}

}  // namespace

DecodedImage decode_png(std::string_view bytes, std::int64_t max_pixels, bool deep) {
  DecoderErrors errors;
  png_structp png = nullptr;
  png_infop info = nullptr;
  const auto release = c10::make_scope_exit([&] { png_destroy_read_struct(&png, &info, nullptr); });
  errors.guard([&] {
    // libpng's warnings are about what is not used here, such as colour profiles.
    png =
        png_create_read_struct(PNG_LIBPNG_VER_STRING, &errors, fail_png, [](png_structp, png_const_charp) {});
    info = png_create_info_struct(png);
    if (info == nullptr) throw std::bad_alloc();
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);
    png_set_read_fn(png, &bytes, take_png_bytes);
    png_read_info(png, info);
  });
  const std::int64_t height = png_get_image_height(png, info);
  const std::int64_t width = png_get_image_width(png, info);
  expect_pixels(height, width, max_pixels);

  deep = deep && png_get_bit_depth(png, info) == 16;
  const at::Tensor image = torch::empty({height, width, 3}, deep ? at::kUInt16 : at::kByte);
  const std::int64_t row_bytes = 3 * width * image.element_size();
  errors.guard([&, pixels = static_cast<std::uint8_t*>(image.data_ptr())] {
    png_set_expand(png);
    deep ? png_set_swap(png) : png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    const int passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    if (std::cmp_not_equal(png_get_rowbytes(png, info), row_bytes))
      png_error(png, "its rows have an unknown layout");
    for (int pass = 0; pass < passes; ++pass) {
      for (std::int64_t row = 0; row < height; ++row) png_read_row(png, pixels + (row_bytes * row), nullptr);
    }
  });
  // Every pixel has passed its checksum by now, so a file may lack its last chunk.
  if (bytes.find("IEND") != std::string_view::npos && bytes.size() - bytes.rfind("IEND") >= 8)
    errors.guard([&] { png_read_end(png, info); });
  png_uint_32 size = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &size, &exif) == 0) return {image};
  return {image, std::string(reinterpret_cast<const char*>(exif), size)};
}

}  // namespace fulmen::detail
