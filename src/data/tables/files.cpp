#include "base/core/files.h"

#include <arrow/io/compressed.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/util/compression.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"
#include "data/tables/csv.h"

namespace fulmen::detail {
namespace {

using ArrowInput = std::shared_ptr<arrow::io::RandomAccessFile>;

FileBytes all_of(const InputFile& file) {
  FileBytes bytes;
  bytes.reserve(file.size() + 2);  // The parser adds two line breaks.
  bytes.resize(file.size());
  file.read(0, bytes.data(), bytes.size());
  return bytes;
}

FileBytes gunzipped(const ArrowInput& input) {
  constexpr std::int64_t piece = 1U << 20U;
  const auto codec = value_of(arrow::util::Codec::Create(arrow::Compression::GZIP));
  const auto stream = value_of(arrow::io::CompressedInputStream::Make(codec.get(), input));
  FileBytes bytes;
  for (auto next = value_of(stream->Read(piece)); next->size() > 0; next = value_of(stream->Read(piece))) {
    bytes += std::string_view(*next);
  }
  return bytes;
}

std::shared_ptr<arrow::Table> read_parquet(const ArrowInput& input) try {
  parquet::ReaderProperties properties;
  properties.set_page_checksum_verification(true);
  parquet::arrow::FileReaderBuilder builder;
  expect_ok(builder.Open(input, properties));
  const auto reader = value_of(builder.Build());
  return value_of(value_of(reader->GetRecordBatchReader())->ToTable());
} catch (const parquet::ParquetException& error) {
  throw Error("Arrow reports: ", printable(error.what()));
}

/// Null if it is in none of the formats that have types.
std::shared_ptr<arrow::Table> read_typed(const ArrowInput& input, std::string_view start) {
  arrow::ipc::IpcReadOptions options;
  options.use_threads = false;
  if (start.starts_with("PAR1")) return read_parquet(input);
  if (start.starts_with("ARROW1"))
    return value_of(value_of(arrow::ipc::RecordBatchFileReader::Open(input, options))->ToTable());
  if (start.starts_with("\xff\xff\xff\xff"))
    return value_of(value_of(arrow::ipc::RecordBatchStreamReader::Open(input, options))->ToTable());
  return nullptr;
}

}  // namespace

TableFile read_table_file(const std::filesystem::path& path, const TableOptions& options) {
  const InputFile source(path);
  const std::string start = source.start();
  if (start.starts_with("PK\3\4"))
    throw Error("it is a zip archive or a workbook; unpack it, or save its sheet as CSV");
  if (start.starts_with("BZh9") || start.starts_with("\3757zXZ") || start.starts_with("(\xb5/\xfd")) {
    throw Error("it is compressed with bzip2, xz or zstd; unpack it, or use gzip");
  }
  const ArrowInput input = value_of(arrow::io::ReadableFile::Open(path.string()));
  TableFile file{.path = path, .cells = read_typed(input, start), .names = {}, .options = options};
  if (file.cells) {
    expect_ok(file.cells->ValidateFull());
    std::ranges::transform(file.cells->ColumnNames(), std::back_inserter(file.names), name_in);
  } else {
    parse_csv(start.starts_with("\x1f\x8b") ? gunzipped(input) : all_of(source), file);
  }
  return file;
}

}  // namespace fulmen::detail
