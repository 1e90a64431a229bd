#include "data/tables/csv_checks.h"

#include <algorithm>

#include <arrow/array.h>
#include <arrow/scalar.h>

#include <fulmen/core/messages.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"

namespace fulmen::detail {
namespace {

std::string_view cell_of(const arrow::Array& column, std::int64_t row) {
  return trimmed(static_cast<const arrow::StringArray&>(column).GetView(row));
}

/// In a table of one column, "" is a missing value, as pandas writes it.
bool is_blank(const arrow::ArrayVector& columns, std::int64_t row) {
  const auto& first = static_cast<const arrow::StringArray&>(*columns.front());
  if (columns.size() == 1 && first.IsValid(row) && first.value_length(row) == 0) return false;
  return std::ranges::all_of(columns, [row](const auto& column) { return cell_of(*column, row).empty(); });
}

/// Files that were joined end to end have their header again.
bool repeats_header(const arrow::ArrayVector& columns, std::int64_t row,
                    const std::vector<std::string>& names) {
  const auto has_name = [row](const auto& column, const std::string& name) {
    const std::string_view text = cell_of(*column, row);
    return text.substr(text.starts_with("\ufeff") ? 3 : 0) == name;
  };
  return columns.size() > 1 && std::ranges::equal(columns, names, has_name) &&
         std::ranges::any_of(names,
                             [](const std::string& name) { return !name.empty() && !number_in(name); });
}

/// Calls `visit(text, row)` for the cells that have `mark` in them, until it returns true.
template <class Visit>
bool any_cell_with(char mark, const TableFile& file, const Visit& visit) {
  for (const auto& column : file.cells->columns()) {
    for (std::int64_t first = 0; const auto& chunk : column->chunks()) {
      const auto& cells = static_cast<const arrow::StringArray&>(*chunk);
      const bool has_mark = std::string_view(*cells.value_data()).find(mark) != std::string_view::npos;
      for (std::int64_t row = 0; has_mark && row < cells.length(); ++row) {
        const std::string_view text = cells.GetView(row);
        if (text.find(mark) != std::string_view::npos && visit(text, first + row)) return true;
      }
      first += cells.length();
    }
  }
  return false;
}

/// A file that was written without quoting may have a cell that starts with a quote. That cell then runs on
/// to the next quote, and has the delimiters of as many rows as it has line breaks.
void check_quotes(const TableFile& file) {
  constexpr std::string_view remedy = "; if quotes are plain text in this file, set quoting to false";
  if (const std::int64_t last = file.cells->num_rows() - 1;
      file.blank_rows.empty() || file.blank_rows.back() != last) {
    throw Error("its row ", file.row_number(last), " opens a quote that is never closed", remedy);
  }
  if (file.options.quoting) return;
  any_cell_with('\n', file, [&](std::string_view text, std::int64_t row) {
    const std::int64_t all = std::ranges::count(text, file.delimiter);
    const std::int64_t of_rows = std::ranges::count(text, '\n') * (std::ssize(file.names) - 1);
    // A comma on each line is usual in an address, but a blank follows it there.
    std::int64_t tight = 0;
    for (std::size_t i = 0; i + 1 < text.size(); ++i) {
      tight +=
          text[i] == file.delimiter && (text[i] == '\t' || !trimmed(text.substr(i + 1, 1)).empty()) ? 1 : 0;
    }
    if (of_rows == 0 || file.delimiter == ' ' || (tight < of_rows && (all != of_rows || all < 4)))
      return false;
    throw Error("a quote in row ", file.row_number(row), " seems to take in the rows below it", remedy,
                ", and otherwise to true");
  });
}

/// A spreadsheet saves a blank row as delimiters alone, and pandas saves a row of missing values in the same
/// way.
void warn_of_empty_rows(const TableFile& file, std::string_view body) {
  if (file.names.size() < 2 || file.blank_rows.front() >= file.num_rows()) return;
  const std::string row = concat('\n', std::string(file.names.size() - 1, file.delimiter));
  const std::string_view data = body.substr(0, body.find_last_not_of(row + '\r'));
  const bool is_first = data.starts_with(row.substr(1) + '\n') || data.starts_with(row.substr(1) + '\r');
  if (!is_first && data.find(row + '\n') == std::string_view::npos &&
      data.find(row + '\r') == std::string_view::npos)
    return;
  rank_zero_warn(concat("in ", file.path,
                        ", rows of empty cells are left out; set keep_empty_rows if they are samples"));
}

void expect_no_totals(const TableFile& file) {
  constexpr std::array<std::string_view, 5> labels = {"grand total", "sum", "total", "total:", "totals"};
  std::int64_t last = file.cells->num_rows() - 1;
  while (std::ranges::binary_search(file.blank_rows, last)) --last;
  if (last < 0) return;
  for (const auto& column : file.cells->columns()) {
    const std::shared_ptr<arrow::Scalar> cell = value_of(column->GetScalar(last));
    const std::string text = cell->is_valid ? name_in(cell->ToString()) : "";
    if (text.empty()) continue;
    if (std::ranges::count(labels, lower_case(text)) == 0) return;
    throw Error("its last row, ", file.row_number(last), ", starts with ", shown_cell(text),
                "; set skip_footer to 1 if it holds totals, and to 0 if it is data");
  }
}

/// Whether each line of the body is one that holds nothing at all, and not even delimiters.
std::vector<bool> find_empty_lines(std::string_view body, bool quoting) {
  std::vector<bool> is_empty = {true};
  bool is_quoted = false;
  for (std::size_t i = 0; i < body.size(); ++i) {
    if (quoting && body[i] == '"') is_quoted = !is_quoted;
    if (is_quoted || (body[i] != '\n' && body[i] != '\r')) {
      is_empty.back() = false;
    } else if (body.substr(i, 2) != "\r\n") {
      is_empty.push_back(true);
    }
  }
  return is_empty;
}

void find_blank_rows(TableFile& file, std::string_view body) {
  std::vector<std::int64_t> empty;
  std::int64_t first = 0;
  for (const auto& batch : value_of(arrow::TableBatchReader(*file.cells).ToRecordBatches())) {
    const arrow::ArrayVector& columns = batch->columns();
    for (std::int64_t row = 0; row < batch->num_rows(); ++row) {
      if (is_blank(columns, row)) {
        file.blank_rows.push_back(empty.emplace_back(first + row));
      } else if (repeats_header(columns, row, file.names)) {
        file.blank_rows.push_back(first + row);
      }
    }
    first += batch->num_rows();
  }
  std::int64_t end_of_data = first;
  while (std::ranges::binary_search(file.blank_rows, end_of_data - 1)) --end_of_data;
  if (!file.options.keep_empty_rows || empty.empty() || empty.front() >= end_of_data) return;
  // Arrow gives an empty line the same cells as a row of delimiters.
  const std::vector<bool> is_empty_line = find_empty_lines(body, file.options.quoting.value_or(true));
  std::erase_if(file.blank_rows, [&](std::int64_t row) {
    const auto line = static_cast<std::size_t>(file.row_number(row) - file.first_row);
    return row < end_of_data && std::ranges::binary_search(empty, row) &&
           (file.names.size() == 1 || (line < is_empty_line.size() && !is_empty_line[line]));
  });
}

void note_style_of_numbers(TableFile& file) {
  file.has_decimal_commas = any_cell_with(
      ',', file, [](std::string_view text, std::int64_t) { return has_decimal_comma(trimmed(text)); });
  // A spreadsheet saves with semicolons or tabs where the point is for thousands.
  file.may_group_thousands = (file.delimiter == ';' || file.delimiter == '\t') &&
                             file.options.decimal_point.empty() &&
                             !any_cell_with('.', file, [](std::string_view text, std::int64_t) {
                               return number_in(trimmed(text)) && !may_have_thousands_point(trimmed(text));
                             });
}

}  // namespace

void check_csv(TableFile& file, std::string_view body) {
  find_blank_rows(file, body);
  check_quotes(file);
  note_style_of_numbers(file);
  if (!file.options.skip_footer) expect_no_totals(file);
  if (!file.options.keep_empty_rows) warn_of_empty_rows(file, body);
}

}  // namespace fulmen::detail
