#include "checkpoint/bytes.h"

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

}  // namespace fulmen::detail
