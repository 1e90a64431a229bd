#include "formats/zip_reader.h"

#include <algorithm>
#include <iomanip>

#include <fulmen/core/error.h>

#include "formats/bytes.h"
#include "formats/tensors.h"

// The layout is that of PKWARE's APPNOTE.TXT, section 4.3.
namespace fulmen::detail {
namespace {

constexpr std::uint64_t end_size = 22;
constexpr std::uint64_t locator_size = 20;
constexpr std::uint64_t local_header_size = 30;
constexpr std::uint32_t see_zip64 = 0xffffffffU;

void expect_signature(Cursor& cursor, std::string_view signature) {
  if (cursor.take(signature.size()) != signature) {
    throw Error("it is damaged: its zip directory makes no sense");
  }
}

/// Replaces the fields that did not fit 32 bits, which the extra data holds in this order.
void widen(Cursor extra, std::initializer_list<std::uint64_t*> fields) {
  while (extra.left() >= 4) {
    const auto kind = extra.number<std::uint16_t>();
    Cursor block{std::string(extra.take(extra.number<std::uint16_t>()))};
    for (std::uint64_t* field : fields) {
      if (kind == 1 && *field == see_zip64) *field = block.number<std::uint64_t>();
    }
  }
}

}  // namespace

std::string checksum_comment(std::uint32_t crc) {
  return concat("fulmen: ", std::hex, std::setw(8), std::setfill('0'), crc);
}

ZipReader::ZipReader(const InputFile& file) : file_(file) {
  read_directory(find_end());
}

std::uint64_t ZipReader::find_end() {
  const std::uint64_t tail_size = std::min<std::uint64_t>(file_.size(), end_size + 0xffff);
  const std::string tail = file_.read(file_.size() - tail_size, tail_size);
  const std::size_t found =
      tail_size < end_size ? std::string::npos : tail.rfind("PK\5\6", tail_size - end_size);
  if (found == std::string::npos) throw Error("it is cut short or damaged: its zip directory is missing");
  const auto comment_size = Cursor(tail.substr(found + end_size - 2, 2)).number<std::uint16_t>();
  if (found + end_size + comment_size != tail_size) {
    throw Error("it is cut short or damaged: it ends in the wrong place");
  }

  checked_whole_ = comment_size == checksum_comment_size;
  if (checked_whole_) {
    std::uint32_t crc = 0;
    for (Cursor all(file_, 0, file_.size() - checksum_comment_size); all.left() > 0;) {
      crc = crc32(all.take(std::min<std::uint64_t>(all.left(), 1U << 20U)), crc);
    }
    if (!tail.ends_with(checksum_comment(crc))) throw Error("it is damaged: its checksum does not match");
  }
  return file_.size() - tail_size + found;
}

void ZipReader::read_directory(std::uint64_t end) {
  Cursor fields(file_, end + 12, 8);
  std::uint64_t size = fields.number<std::uint32_t>();
  std::uint64_t offset = fields.number<std::uint32_t>();
  if (end >= locator_size && file_.read(end - locator_size, 4) == "PK\6\7") {
    Cursor wide(file_, Cursor(file_, end - locator_size + 8, 8).number<std::uint64_t>(), 56);
    expect_signature(wide, "PK\6\6");
    wide.take(36);
    size = wide.number<std::uint64_t>();
    offset = wide.number<std::uint64_t>();
  }
  for (Cursor entries(file_, offset, size); entries.left() > 0;) {
    expect_signature(entries, "PK\1\2");
    entries.take(6);
    Record record{};
    record.compressed = entries.number<std::uint16_t>() != 0;
    entries.take(4);
    record.crc = entries.number<std::uint32_t>();
    std::uint64_t stored_size = entries.number<std::uint32_t>();
    record.size = entries.number<std::uint32_t>();
    const auto name_size = entries.number<std::uint16_t>();
    const auto extra_size = entries.number<std::uint16_t>();
    const auto comment_size = entries.number<std::uint16_t>();
    entries.take(8);
    record.header_offset = entries.number<std::uint32_t>();
    const std::string name(entries.take(name_size));
    widen(Cursor(std::string(entries.take(extra_size))), {&record.size, &stored_size, &record.header_offset});
    entries.take(comment_size);
    records_.try_emplace(name.substr(name.find('/') + 1), record);
  }
}

at::Tensor ZipReader::read(const std::string& name) {
  const auto found = records_.find(name);
  if (found == records_.end()) {
    throw Error("it is a zip file, but lacks the record ", std::quoted(name), " of torch.save");
  }
  const Record& record = found->second;
  if (record.compressed) throw Error("it has been compressed; unpack it and zip it again with `zip -0`");

  Cursor header(file_, record.header_offset, local_header_size);
  expect_signature(header, "PK\3\4");
  header.take(22);
  const std::uint64_t name_size = header.number<std::uint16_t>();
  const std::uint64_t offset =
      record.header_offset + local_header_size + name_size + header.number<std::uint16_t>();
  file_.expect(offset, record.size);
  bytes_read_ += record.size;
  if (bytes_read_ > file_.size()) throw Error("it is damaged: its records overlap");

  at::Tensor memory = read_memory(file_, offset, record.size);
  // torch.save can be told to leave checksums at 0.
  if (!checked_whole_ && record.crc != 0 && crc32(bytes_of(memory)) != record.crc) {
    throw Error("it is damaged: the checksum of ", std::quoted(name), " does not match");
  }
  return memory;
}

}  // namespace fulmen::detail
