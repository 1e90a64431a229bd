#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "core/files.h"

namespace fulmen::detail {

/// The comment that ends Fulmen's archives: the CRC-32 of every byte before it.
std::string checksum_comment(std::uint32_t crc);
inline constexpr std::uint16_t checksum_comment_size = 16;

/// The uncompressed records of a zip file, by their names below its top folder. LibTorch's own reader checks
/// no checksums, and trusts declared sizes.
class ZipReader {
 public:
  /// Checks the checksum comment, if the file has one.
  explicit ZipReader(const InputFile& file);

  bool contains(const std::string& name) const { return records_.contains(name); }
  /// A record's bytes, checked against their checksum.
  at::Tensor read(const std::string& name);

 private:
  struct Record {
    std::uint64_t header_offset;
    std::uint64_t size;
    std::uint32_t crc;
    bool compressed;
  };

  std::uint64_t find_end();
  void read_directory(std::uint64_t end);

  const InputFile& file_;
  std::map<std::string, Record> records_;
  std::uint64_t bytes_read_ = 0;
  bool checked_whole_ = false;
};

}  // namespace fulmen::detail
