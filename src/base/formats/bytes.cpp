#include "base/formats/bytes.h"

#include <algorithm>

#include <fulmen/core/error.h>

namespace fulmen::detail {

Cursor::Cursor(const InputFile& file, std::uint64_t offset, std::uint64_t length)
    : file_(&file), offset_(offset), unread_(length) {
  file.expect(offset, length);
}

std::string_view Cursor::take(std::uint64_t length) {
  if (length > left()) {
    throw Error("it is cut short or damaged: ", length, " bytes are needed where ", left(), " are left");
  }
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

void append_utf8(std::string& text, std::uint32_t point) {
  const unsigned more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
  text += static_cast<char>((more == 0 ? 0 : 0xff80U >> more) | (point >> (6 * more)));
  for (unsigned left = more; left-- > 0;) text += static_cast<char>(0x80U | ((point >> (6 * left)) & 0x3fU));
}

}  // namespace fulmen::detail
