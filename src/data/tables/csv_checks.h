#pragma once

#include "data/tables/table_file.h"

// Looks through the cells of a CSV file for what parses, and yet may not be what its author meant.
namespace fulmen::detail {

std::vector<std::int64_t> find_blank_rows(const TableFile& file);
bool has_decimal_commas(const TableFile& file);

/// Throws or warns. `body` is the text that the cells came from, and the blank rows must have been found.
void check_csv(const TableFile& file, std::string_view body);

}  // namespace fulmen::detail
