#pragma once

#include <arrow/csv/options.h>

#include "data/tables/file_text.h"
#include "data/tables/table_file.h"

// What the first rows of a CSV file show: its delimiter, its comments and its header.
namespace fulmen::detail {

arrow::csv::ParseOptions parse_options(char delimiter, const TableOptions& given);
/// Whether a row's text has nothing but delimiters, quotes and blanks.
bool is_blank_row(std::string_view text, char delimiter);

/// Sets the file's `delimiter`, `names` and `first_row`, and returns its rows of data. Those lie within
/// `text`, from which it takes the comments out.
std::string_view find_layout(FileBytes& text, TableFile& file);

}  // namespace fulmen::detail
