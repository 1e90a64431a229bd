#pragma once

#include "data/tables/file_text.h"
#include "data/tables/table_file.h"

namespace fulmen::detail {

/// Fills `file`, which has its path and its options, from the decoded text of a CSV or TSV file.
void parse_csv(FileBytes text, TableFile& file);

}  // namespace fulmen::detail
