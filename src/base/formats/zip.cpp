#include "base/formats/zip.h"

#include <algorithm>
#include <iomanip>

#include <torch/types.h>

#include "base/formats/tensors.h"

// From the miniz within LibTorch, which ships no header for it.
extern "C" std::size_t tinfl_decompress_mem_to_mem(void* into, std::size_t room, const void* from,
                                                   std::size_t size, int flags);

// The layout is that of PKWARE's APPNOTE.TXT, section 4.3.
namespace fulmen::detail {
namespace {

constexpr std::uint64_t end_size = 22;
constexpr std::uint64_t locator_size = 20;
constexpr std::uint64_t local_header_size = 30;
constexpr std::uint32_t see_zip64 = 0xffffffffU;
constexpr std::uint16_t zip64_version = 45;
constexpr std::uint16_t deflate = 8;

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

at::Tensor inflate(const at::Tensor& stored, std::uint64_t size) {
  constexpr std::uint64_t best_ratio = 1032;  // Deflate can do no better.
  if (size / best_ratio <= stored.nbytes()) {
    at::Tensor memory = torch::empty({static_cast<std::int64_t>(size)}, torch::kByte);
    if (tinfl_decompress_mem_to_mem(memory.data_ptr(), size, stored.data_ptr(), stored.nbytes(), 0) == size) {
      return memory;
    }
  }
  throw Error("it is damaged: it does not unpack to its ", size, " bytes");
}

std::uint32_t crc_of(Cursor bytes) {
  std::uint32_t crc = 0;
  while (bytes.left() > 0) crc = crc32(bytes.take(std::min<std::uint64_t>(bytes.left(), 1U << 20U)), crc);
  return crc;
}

template <class... Numbers>
std::string zip_fields(Numbers... numbers) {
  std::string bytes;
  (append_number(bytes, numbers), ...);
  return bytes;
}

}  // namespace

std::string checksum_comment(std::uint32_t crc) {
  return concat("fulmen: ", std::hex, std::setw(8), std::setfill('0'), crc);
}

ZipReader::ZipReader(const InputFile& file, ZipKind kind) : file_(file), kind_(kind) {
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

  checked_whole_ = kind_ == ZipKind::torch && comment_size == checksum_comment_size;
  if (checked_whole_) {
    const std::uint32_t crc = crc_of(Cursor(file_, 0, file_.size() - checksum_comment_size));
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
    record.method = entries.number<std::uint16_t>();
    entries.take(4);
    record.crc = entries.number<std::uint32_t>();
    record.stored_size = entries.number<std::uint32_t>();
    record.size = entries.number<std::uint32_t>();
    const auto name_size = entries.number<std::uint16_t>();
    const auto extra_size = entries.number<std::uint16_t>();
    const auto comment_size = entries.number<std::uint16_t>();
    entries.take(8);
    record.header_offset = entries.number<std::uint32_t>();
    const std::string name(entries.take(name_size));
    widen(Cursor(std::string(entries.take(extra_size))),
          {&record.size, &record.stored_size, &record.header_offset});
    entries.take(comment_size);
    names_.push_back(kind_ == ZipKind::torch ? name.substr(name.find('/') + 1) : name);
    records_.try_emplace(names_.back(), record);
  }
}

std::pair<ZipReader::Record, std::uint64_t> ZipReader::locate(const std::string& name) const {
  const auto found = records_.find(name);
  if (found == records_.end()) {
    throw Error("it is a zip file, but lacks the record ", std::quoted(name), " of torch.save");
  }
  const Record& record = found->second;
  if (record.method != 0 && (record.method != deflate || kind_ == ZipKind::torch)) {
    throw Error("it has been compressed; unpack it and zip it again with `zip -0`");
  }

  Cursor header(file_, record.header_offset, local_header_size);
  expect_signature(header, "PK\3\4");
  header.take(22);
  const std::uint64_t name_size = header.number<std::uint16_t>();
  const std::uint64_t offset =
      record.header_offset + local_header_size + name_size + header.number<std::uint16_t>();
  file_.expect(offset, record.method == deflate ? record.stored_size : record.size);
  return {record, offset};
}

void ZipReader::count_as_read(std::uint64_t bytes) {
  bytes_read_ += bytes;
  if (bytes_read_ > file_.size()) throw Error("it is damaged: its records overlap");
}

void ZipReader::expect_checksum(const std::string& name, const std::function<std::uint32_t()>& crc) const {
  // torch.save can be told to leave checksums at 0.
  if (const std::uint32_t listed = records_.at(name).crc; !checked_whole_ && listed != 0 && crc() != listed) {
    throw Error("it is damaged: the checksum of ", std::quoted(name), " does not match");
  }
}

at::Tensor ZipReader::read(const std::string& name) {
  const auto [record, offset] = locate(name);
  const std::uint64_t stored_size = record.method == deflate ? record.stored_size : record.size;
  count_as_read(stored_size);
  if (record.method == deflate) {
    unpacked_ += std::min(record.size, most_unpacked(file_.size()) + 1);
    expect_moderate_unpacking(file_.size(), unpacked_, "save it without compression");
  }
  at::Tensor memory = read_memory(file_, offset, stored_size);
  if (record.method == deflate) memory = inflate(memory, record.size);
  expect_checksum(name, [&] { return crc32(bytes_of(memory)); });
  return memory;
}

at::Tensor ZipReader::map(const std::string& name) const {
  constexpr std::uint64_t least = 64U << 10U;  // A process may have only so many mappings.
  const auto [record, offset] = locate(name);
  const bool aligned = offset % alignof(std::max_align_t) == 0;
  return (record.size >= least && aligned ? map_memory : read_memory)(file_, offset, record.size);
}

void ZipReader::check(const std::string& name) {
  const auto place = locate(name);
  count_as_read(place.first.size);
  expect_checksum(name, [&] { return crc_of(Cursor(file_, place.second, place.first.size)); });
}

void ZipWriter::add(const std::string& name, std::initializer_list<std::string_view> pieces) {
  using Short = std::uint16_t;
  if (!std::in_range<Short>(name.size())) throw Error("a name of ", name.size(), " bytes is too long");
  std::uint64_t size = 0;
  std::uint32_t crc = 0;
  for (const std::string_view piece : pieces) {
    size += piece.size();
    crc = crc32(piece, crc);
  }
  constexpr Short utf8_names = 0x800;
  constexpr Short first_day = 0x21;  // Of 1980, so that equal contents give equal files.
  const std::string common = zip_fields(zip64_version, utf8_names, Short(), Short(), first_day, crc,
                                        see_zip64, see_zip64, static_cast<Short>(name.size()));
  const std::string header =
      "PK\3\4" + common + zip_fields(Short{20}) + name + zip_fields(Short{1}, Short{16}, size, size);
  directory_ += "PK\1\2" + zip_fields(zip64_version) + common +
                zip_fields(Short{28}, Short(), Short(), Short(), std::uint32_t(), see_zip64) + name +
                zip_fields(Short{1}, Short{24}, size, size, offset_);
  sink_(header);
  for (const std::string_view piece : pieces) sink_(piece);
  offset_ += header.size() + size;
  ++count_;
}

void ZipWriter::finish() {
  const std::uint64_t size = directory_.size();
  const std::uint32_t no_disks = 0;
  if (count_ == 0) {  // NumPy knows an empty archive by its plain end.
    sink_("PK\5\6" + std::string(end_size - 4, '\0'));
    return;
  }
  sink_(directory_ + "PK\6\6" +
        zip_fields(std::uint64_t{44}, zip64_version, zip64_version, no_disks, no_disks, count_, count_, size,
                   offset_) +
        "PK\6\7" + zip_fields(no_disks, offset_ + size, std::uint32_t{1}) + "PK\5\6" +
        zip_fields(no_disks, see_zip64, see_zip64, see_zip64, std::uint16_t()));
}

}  // namespace fulmen::detail
