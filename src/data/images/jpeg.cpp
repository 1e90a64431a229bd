#include <array>
#include <cstdio>

#include <c10/util/ScopeExit.h>

#include "data/images/decoder.h"

// clang-format off: these need <cstdio>, and this order.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace fulmen::detail {
namespace {

void fail_jpeg(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  static_cast<DecoderErrors*>(jpeg->client_data)->fail(message.data());
}

/// libjpeg only warns when pixels are lost, and makes some up. The warnings here are those that lose none.
void judge_jpeg_message(j_common_ptr jpeg, int level) {
  const int code = jpeg->err->msg_code;
  const bool harmless = code == JWRN_ADOBE_XFORM || code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                        code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !harmless) fail_jpeg(jpeg);
}

/// A JPEG file holds how much light each ink lets through, so a colour is its product with black's.
at::Tensor rgb_of_inks(const at::Tensor& inks) {
  const at::Tensor wide = inks.to(at::kInt);
  return (wide.slice(2, 0, 3) * wide.slice(2, 3) + 127).floor_divide(255).to(at::kByte);
}

}  // namespace

DecodedImage decode_jpeg(std::string_view bytes, std::int64_t max_pixels) {
  DecoderErrors errors;
  jpeg_error_mgr handlers{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&handlers);
  jpeg.client_data = &errors;
  handlers.error_exit = fail_jpeg;
  handlers.emit_message = judge_jpeg_message;
  const auto release = c10::make_scope_exit([&] { jpeg_destroy_decompress(&jpeg); });
  errors.guard([&] {
    jpeg_create_decompress(&jpeg);
    jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, UINT16_MAX);
    jpeg_read_header(&jpeg, TRUE);
  });
  expect_pixels(jpeg.image_height, jpeg.image_width, max_pixels);
  if (jpeg.data_precision != 8)
    throw Error("it has ", jpeg.data_precision, " bits a sample; save it with 8, or as PNG");

  std::string exif;
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr && exif.empty();
       marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with(std::string_view("Exif\0\0", 6))) exif = data.substr(6);
  }

  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  at::Tensor image = torch::empty({jpeg.image_height, jpeg.image_width, has_inks ? 4 : 3}, at::kByte);
  errors.guard([&jpeg, pixels = image.data_ptr<std::uint8_t>(), stride = image.stride(0)] {
    jpeg_start_decompress(&jpeg);
    while (jpeg.output_scanline < jpeg.output_height) {
      JSAMPROW row = pixels + (jpeg.output_scanline * stride);
      jpeg_read_scanlines(&jpeg, &row, 1);
    }
  });
  return {has_inks ? rgb_of_inks(image) : image, exif};
}

}  // namespace fulmen::detail
