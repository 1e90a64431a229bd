#include "data/tables/csv.h"

#include <ATen/Parallel.h>
#include <arrow/csv/reader.h>
#include <arrow/io/memory.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"
#include "data/tables/csv_checks.h"
#include "data/tables/csv_layout.h"

namespace fulmen::detail {
namespace {

/// On threads, Arrow does not know the number of a row. So a file with an odd row is read again without them.
std::shared_ptr<arrow::Table> read_cells(std::string_view body, TableFile& file, bool on_threads) {
  arrow::csv::ReadOptions reading;
  reading.use_threads = on_threads;
  // Each block costs time for each column.
  if (!on_threads || file.names.size() > 1000) reading.block_size = longest_row;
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

void parse_csv(FileBytes text, TableFile& file) {
  remove_footer(text, file.options.skip_footer.value_or(0));
  // Arrow lets an open quote run to the end of the file, which shows in that this blank row is missing.
  text += "\n\n";
  const std::string_view body = find_layout(text, file);
  if (body.empty()) throw Error("its header opens a quote that is never closed; close it");
  file.cells =
      read_cells(body, file, /*on_threads=*/at::get_num_threads() > 1 && body.size() > longest_row / 4);
  check_csv(file, body);
}

}  // namespace fulmen::detail
