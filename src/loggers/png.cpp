#include "loggers/png.h"

#include "core/binary.h"

namespace fulmen::detail {
namespace {

std::string big_endian(std::uint64_t number) {
  std::string bytes;
  append_number(bytes, __builtin_bswap32(static_cast<std::uint32_t>(number)));
  return bytes;
}

std::string chunk(const std::string& kind, const std::string& data) {
  return big_endian(data.size()) + kind + data + big_endian(crc32(data, crc32(kind)));
}

/// A zlib stream of stored blocks (RFC 1950 and 1951).
std::string store(std::string_view data) {
  std::uint32_t sum = 1;
  std::uint32_t sum_of_sums = 0;
  for (const unsigned char byte : data) {
    sum = (sum + byte) % 65521;
    sum_of_sums = (sum_of_sums + sum) % 65521;
  }
  std::string stream = "\x78\x01";
  while (!data.empty()) {
    const auto size = static_cast<std::uint16_t>(std::min<std::size_t>(data.size(), 0xffff));
    append_number(stream, size == data.size());
    append_number(stream, size);
    append_number(stream, static_cast<std::uint16_t>(~size));
    stream += data.substr(0, size);
    data.remove_prefix(size);
  }
  return stream + big_endian((sum_of_sums << 16U) | sum);
}

}  // namespace

std::string encode_png(const at::Tensor& image) {
  const auto row_size = static_cast<std::size_t>(image.size(1) * image.size(2));
  const std::string_view pixels = bytes_of(image);
  std::string rows;
  for (std::size_t at = 0; at < pixels.size(); at += row_size) {
    rows.append(1, '\0').append(pixels.substr(at, row_size));
  }
  const char colour_type = image.size(2) == 1 ? '\0' : (image.size(2) == 3 ? '\2' : '\6');
  const std::string header =
      big_endian(image.size(1)) + big_endian(image.size(0)) + std::string{8, colour_type, 0, 0, 0};
  return "\x89PNG\r\n\x1a\n" + chunk("IHDR", header) + chunk("IDAT", store(rows)) + chunk("IEND", "");
}

}  // namespace fulmen::detail
