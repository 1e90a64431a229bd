#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include <ATen/core/Tensor.h>

#include "base/formats/bytes.h"

namespace fulmen::detail {

/// The comment that ends Fulmen's archives: the CRC-32 of every byte before it.
std::string checksum_comment(std::uint32_t crc);
inline constexpr std::uint16_t checksum_comment_size = 16;

enum class ZipKind : std::uint8_t {
  /// Its records are named from below its one top folder, and none that is read may be compressed.
  torch,
  plain,
};

/// The records of a zip file. LibTorch's own reader checks no checksums, and trusts declared sizes.
class ZipReader {
 public:
  /// Checks the checksum comment, if the file has one.
  explicit ZipReader(const InputFile& file, ZipKind kind = ZipKind::torch);

  /// In the order of the file.
  const std::vector<std::string>& names() const { return names_; }
  bool contains(const std::string& name) const { return records_.contains(name); }
  /// Of a record that it contains.
  std::uint64_t size_of(const std::string& name) const { return records_.at(name).size; }
  /// A record's bytes, checked against their checksum.
  at::Tensor read(const std::string& name);
  /// An uncompressed record's bytes, unchecked. If they are many, they take memory only once they are read.
  at::Tensor map(const std::string& name) const;
  /// Checks an uncompressed record against its checksum, a little at a time.
  void check(const std::string& name);

 private:
  struct Record {
    std::uint64_t header_offset;
    std::uint64_t size;
    std::uint64_t stored_size;
    std::uint32_t crc;
    std::uint16_t method;
  };

  /// The record, and where its bytes begin.
  std::pair<Record, std::uint64_t> locate(const std::string& name) const;
  void count_as_read(std::uint64_t bytes);
  /// Calls `crc` only if the record's checksum is needed.
  void expect_checksum(const std::string& name, const std::function<std::uint32_t()>& crc) const;
  std::uint64_t find_end();
  void read_directory(std::uint64_t end);

  const InputFile& file_;
  ZipKind kind_;
  std::vector<std::string> names_;
  std::map<std::string, Record> records_;
  std::uint64_t bytes_read_ = 0;
  std::uint64_t unpacked_ = 0;
  bool checked_whole_ = false;
};

/// Writes uncompressed records of any size. LibTorch's own writer would put them into a folder.
class ZipWriter {
 public:
  explicit ZipWriter(ByteSink sink) : sink_(std::move(sink)) {}

  void add(const std::string& name, std::initializer_list<std::string_view> pieces);
  void finish();

 private:
  ByteSink sink_;
  std::string directory_;
  std::uint64_t offset_ = 0;
  std::uint64_t count_ = 0;
};

}  // namespace fulmen::detail
