#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

namespace fulmen::detail {

static_assert(std::endian::native == std::endian::little,
              "the file formats are read and written as little-endian");

template <class Number>
void append_number(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

/// The checksum of zip and PNG files, of `bytes` after those that gave `so_far`.
std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far = 0);
/// Castagnoli's variant, which TensorBoard uses.
std::uint32_t crc32c(std::string_view bytes);

}  // namespace fulmen::detail
