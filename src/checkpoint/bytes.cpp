#include "checkpoint/bytes.h"

#include <algorithm>
#include <array>

#include <fulmen/core/error.h>

namespace fulmen::detail {
namespace {

// tables[k][b] is the remainder of the byte b followed by k zero bytes, so eight bytes can go at once.
constexpr auto tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> made{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : made) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1U) ^ ((remainder & 1U) * 0xedb88320U);
      table[byte] = remainder;
    }
  }
  return made;
}();

}  // namespace

Cursor::Cursor(const InputFile& file, std::uint64_t offset, std::uint64_t length)
    : file_(&file), offset_(offset), unread_(length) {
  file.expect(offset, length);
}

std::string_view Cursor::take(std::uint64_t length) {
  if (length > left()) throw Error("it is cut short or damaged: ", length, " bytes are needed where ", left(), " are left");
  if (const std::uint64_t ready = buffer_.size() - used_; length > ready) {
    constexpr std::uint64_t chunk = 1U << 16U;
    const std::uint64_t more = std::min(unread_, std::max(length - ready, chunk));
    buffer_.erase(0, std::exchange(used_, 0));
    buffer_.resize(ready + more);
    file_->read(offset_, buffer_.data() + ready, more);
    offset_ += more;
    unread_ -= more;
  }
  consumed_ += length;
  return std::string_view(buffer_).substr(std::exchange(used_, used_ + length), length);
}

std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far) {
  std::uint32_t crc = ~so_far;
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), 8);
    word ^= crc;
    crc = 0;
    for (std::size_t i = 0; i < 8; ++i) crc ^= tables[7 - i][(word >> (8 * i)) & 0xffU];
  }
  for (const char byte : bytes) crc = (crc >> 8U) ^ tables[0][(crc ^ static_cast<std::uint8_t>(byte)) & 0xffU];
  return ~crc;
}

}  // namespace fulmen::detail
