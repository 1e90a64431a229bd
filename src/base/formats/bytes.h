#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <string_view>

#include "base/core/binary.h"
#include "base/core/files.h"

namespace fulmen::detail {

/// Where a writer's bytes go.
using ByteSink = std::function<void(std::string_view)>;

/// Reads forwards through some bytes, or through a part of a file. Reading past the end throws.
class Cursor {
 public:
  explicit Cursor(std::string bytes) : buffer_(std::move(bytes)) {}
  Cursor(const InputFile& file, std::uint64_t offset, std::uint64_t length);

  /// The next bytes, which last until the next call.
  std::string_view take(std::uint64_t length);

  template <class Number>
  Number number() {
    std::array<char, sizeof(Number)> bytes{};
    take(bytes.size()).copy(bytes.data(), bytes.size());
    return std::bit_cast<Number>(bytes);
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

void append_utf8(std::string& text, std::uint32_t point);

}  // namespace fulmen::detail
