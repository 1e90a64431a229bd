#include "data/tables/csv.h"

#include <algorithm>
#include <iconv.h>

#include <ATen/Parallel.h>
#include <arrow/csv/parser.h>
#include <arrow/csv/reader.h>
#include <arrow/io/memory.h>
#include <arrow/util/utf8.h>
#include <c10/util/ScopeExit.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"
#include "data/tables/csv_checks.h"

namespace fulmen::detail {
namespace {

constexpr std::int32_t longest_row = 16U << 20U;
constexpr std::size_t sampled_rows = 50;

FileBytes converted_to_utf8(FileBytes& bytes, const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw Error("the encoding ", shown_cell(encoding), " is not known; `iconv --list` has the names");
  }
  const auto release = c10::make_scope_exit([&] { iconv_close(converter); });
  FileBytes text(4 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  if (unread > 0)
    throw Error("its byte ", bytes.size() - unread, " is not ", encoding, "; set encoding to the file's");
  text.resize(text.size() - room);
  return text;
}

FileBytes decoded(FileBytes bytes, const std::string& encoding) {
  if (lower_case(encoding) != "utf-8") bytes = converted_to_utf8(bytes, encoding);
  if (bytes.find('\0') != std::string::npos) {
    throw Error("it has zero bytes, and so is no table in ", encoding,
                R"(; if it is text, set encoding to "UTF-16")");
  }
  arrow::util::InitializeUTF8();
  if (!arrow::util::ValidateUTF8(bytes)) {
    std::istringstream lines{std::string(bytes)};
    std::string line;
    std::int64_t number = 1;
    while (std::getline(lines, line) && is_utf8(line)) ++number;
    throw Error("its line ", number, ", ", shown_cell(line),
                R"(, is not UTF-8; set encoding to the file's, such as "windows-1252")");
  }
  if (bytes.starts_with("\ufeff")) bytes.erase(0, 3);
  return bytes;
}

arrow::csv::ParseOptions parse_options(char delimiter, const TableOptions& given) {
  arrow::csv::ParseOptions options;
  options.delimiter = delimiter;
  options.quoting = given.quoting.value_or(true);
  options.ignore_empty_lines = false;  // So that rows keep their numbers.
  return options;
}

/// Whether a row's text has nothing but delimiters, quotes and blanks.
bool is_blank_row(std::string_view text, char delimiter) {
  return std::ranges::all_of(text, [=](char c) {
    return c == delimiter || std::string_view(" \t\r\n\"").find(c) != std::string_view::npos;
  });
}

void remove_footer(FileBytes& text, std::int64_t lines) {
  for (; lines > 0 && !text.empty(); --lines) {
    const std::size_t line_break = text.find_last_of("\r\n", text.find_last_not_of(",; \t\r\n\""));
    text.resize(line_break == std::string::npos ? 0 : line_break);
  }
}

struct SampledRow {
  std::vector<std::string> cells;
  std::int64_t number = 0;
  /// Where it begins and ends in the text.
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// The first rows that are neither skipped nor blank.
std::vector<SampledRow> first_rows(std::string_view text, char delimiter, const TableOptions& options) {
  std::vector<SampledRow> rows;
  std::size_t begin = 0;
  for (std::int64_t number = 1; begin < text.size() && rows.size() < sampled_rows; ++number) {
    arrow::csv::BlockParser parser(parse_options(delimiter, options), -1, -1, /*max_num_rows=*/1);
    std::uint32_t length = 0;
    expect_ok(parser.ParseFinal(text.substr(begin, longest_row), &length));
    SampledRow row{.cells = {}, .number = number, .begin = begin, .end = begin + length};
    if (number > options.skip_rows && !is_blank_row(text.substr(begin, length), delimiter)) {
      expect_ok(parser.VisitLastRow([&](const std::uint8_t* cell, std::uint32_t size, auto...) {
        row.cells.push_back(name_in({reinterpret_cast<const char*>(cell), size}));
        return arrow::Status::OK();
      }));
      rows.push_back(std::move(row));
    }
    begin += length;
  }
  return rows;
}

/// The delimiter that divides all the first rows alike. If there is none, it is the one that comes nearest,
/// and the row that does not fit is reported later.
char choose_delimiter(std::string_view text, const TableOptions& options) {
  if (!options.delimiter.empty()) return options.delimiter.front();
  std::string fitting;
  std::pair<std::int64_t, char> nearest = {0, '\t'};
  for (const char delimiter : {',', ';', '\t'}) {
    if (options.decimal_point == std::string(1, delimiter)) continue;
    const std::vector<SampledRow> rows = first_rows(text, delimiter, options);
    const auto divided =
        std::ranges::count_if(rows, [](const SampledRow& row) { return row.cells.size() > 1; });
    const auto like_first = [&](const SampledRow& row) {
      return row.cells.size() == rows.front().cells.size();
    };
    if (divided > 0 && std::ranges::all_of(rows, like_first)) fitting += delimiter;
    if (divided > nearest.first) nearest = {divided, delimiter};
  }
  if (fitting.size() > 1) {
    throw Error("more than one of comma, semicolon and tab divides all its rows alike; set delimiter");
  }
  return fitting.empty() ? nearest.second : fitting.front();
}

/// On threads, Arrow does not know the number of a row. So a file with an odd row is read again without them.
std::shared_ptr<arrow::Table> read_cells(std::string_view body, TableFile& file, bool on_threads) {
  arrow::csv::ReadOptions reading;
  reading.use_threads = on_threads;
  if (!on_threads) reading.block_size = longest_row;
  arrow::csv::ConvertOptions converting;
  converting.check_utf8 = false;
  converting.null_values = {""};
  converting.strings_can_be_null = true;
  converting.quoted_strings_can_be_null = false;
  for (std::size_t i = 0; i < file.names.size(); ++i) {
    converting.column_types[reading.column_names.emplace_back(concat(i))] = arrow::utf8();
  }
  std::string fault;
  arrow::csv::ParseOptions parsing = parse_options(file.delimiter, file.options);
  parsing.newlines_in_values = body.find('"') != std::string_view::npos;  // It costs a pass over the text.
  parsing.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
    if (on_threads) return arrow::csv::InvalidRowResult::Error;
    const std::int64_t number = file.first_row - 1 + row.number;
    if (is_blank_row(row.text, file.delimiter)) {
      file.skipped_rows.push_back(number);
      return arrow::csv::InvalidRowResult::Skip;
    }
    fault = concat(
        "its row ", number, ", ", shown_cell(trimmed(row.text)), ", has ", row.actual_columns,
        " cells, and its header (", printable(join(file.names)), ") has ", row.expected_columns,
        "; mend that row, or set skip_rows for a title above the header, skip_footer for notes below the "
        "data, delimiter for another character between cells, or decimal_point for decimal commas");
    return arrow::csv::InvalidRowResult::Error;
  };
  const auto input = std::make_shared<arrow::io::BufferReader>(std::make_shared<arrow::Buffer>(body));
  auto cells = value_of(arrow::csv::TableReader::Make(arrow::io::default_io_context(), input, reading,
                                                      parsing, converting))
                   ->Read();
  if (on_threads && !cells.ok()) return read_cells(body, file, false);
  if (!fault.empty()) throw Error(fault);
  return value_of(std::move(cells));
}

}  // namespace

void parse_csv(FileBytes bytes, TableFile& file) {
  const TableOptions& options = file.options;
  FileBytes text = decoded(std::move(bytes), options.encoding);
  remove_footer(text, options.skip_footer.value_or(0));
  // Arrow lets an open quote run to the end of the file, which shows in that this blank row is missing.
  text += "\n\n";
  file.delimiter = choose_delimiter(text, options);
  const std::vector<SampledRow> rows = first_rows(text, file.delimiter, options);
  if (rows.empty())
    throw Error(options.skip_rows > 0 ? "it has no rows after skip_rows; lower that" : "it is empty");
  const bool has_header = options.column_names.empty();
  file.names = has_header ? rows.front().cells : options.column_names;
  file.first_row = rows.front().number + (has_header ? 1 : 0);

  const std::string_view body =
      std::string_view(text).substr(has_header ? rows.front().end : rows.front().begin);
  if (body.empty()) throw Error("its header opens a quote that is never closed; close it");
  file.cells =
      read_cells(body, file, /*on_threads=*/at::get_num_threads() > 1 && body.size() > longest_row / 4);
  file.blank_rows = find_blank_rows(file);
  file.has_decimal_commas = has_decimal_commas(file);
  check_csv(file, body);
}

}  // namespace fulmen::detail
