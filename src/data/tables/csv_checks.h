#pragma once

#include "data/tables/table_file.h"

// Looks through the cells of a CSV file for what parses, and yet may not be what its author meant.
namespace fulmen::detail {

/// Notes the file's blank rows and how it writes numbers, or throws. `body` is the text that the cells came
/// from.
void check_csv(TableFile& file, std::string_view body);

}  // namespace fulmen::detail
