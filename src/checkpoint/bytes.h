#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>

#include "core/files.h"

namespace fulmen::detail {

static_assert(std::endian::native == std::endian::little, "the file formats are read and written as little-endian");

/// Where a writer's bytes go.
using ByteSink = std::function<void(std::string_view)>;

template <class Number>
void append_number(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

/// Reads forwards through some bytes, or through a part of a file. Reading past the end throws.
class Cursor {
 public:
  explicit Cursor(std::string bytes) : buffer_(std::move(bytes)) {}
  Cursor(const InputFile& file, std::uint64_t offset, std::uint64_t length);

  /// The next bytes, which last until the next call.
  std::string_view take(std::uint64_t length);

  template <class Number>
  Number number() {
    Number value{};
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::uint64_t consumed() const { return consumed_; }
  std::uint64_t left() const { return buffer_.size() - used_ + unread_; }

 private:
  const InputFile* file_ = nullptr;
  std::uint64_t offset_ = 0;
  std::uint64_t unread_ = 0;
  std::string buffer_;
  std::size_t used_ = 0;
  std::uint64_t consumed_ = 0;
};

/// The CRC-32 of zip files, of `bytes` after those that gave `so_far`.
std::uint32_t crc32(std::string_view bytes, std::uint32_t so_far = 0);

}  // namespace fulmen::detail
