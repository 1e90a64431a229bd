#pragma once

#include <string>

#include <arrow/stl_allocator.h>

#include "data/tables/table_file.h"

namespace fulmen::detail {

/// Arrow's allocator takes large pages from the system, which saves a fault for each small one.
using FileBytes = std::basic_string<char, std::char_traits<char>, arrow::stl::allocator<char>>;

/// Fills `file`, which has its path and its options, from the bytes of a CSV or TSV file.
void parse_csv(FileBytes bytes, TableFile& file);

}  // namespace fulmen::detail
