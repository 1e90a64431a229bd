#pragma once

#include <unordered_map>

#include <arrow/table.h>

#include <fulmen/arrow/table.h>

namespace fulmen::detail {

/// One file's cells. Those of a CSV file stay text until they are asked for as numbers or as classes.
struct TableFile {
  std::filesystem::path path;
  TableOptions options;
  /// What the cells of a compressed file were allocated from. It has to outlive them.
  std::shared_ptr<arrow::MemoryPool> pool = nullptr;
  std::shared_ptr<arrow::Table> cells = nullptr;
  std::vector<std::string> names = {};
  /// The place of each name, by its lower case.
  std::unordered_multimap<std::string, std::size_t> places = {};
  /// Those that pandas has noted as its frame's index.
  std::vector<std::string> index_names = {};

  /// These are for a CSV file. Blank rows and repeats of the header are still among the cells, and are listed
  /// in order.
  std::vector<std::int64_t> blank_rows = {};
  /// The number that a user would give the first row of cells, and the numbers of later rows that have none.
  std::int64_t first_row = 1;
  std::vector<std::int64_t> skipped_rows = {};
  char delimiter = 0;
  bool has_decimal_commas = false;
  /// Whether it may have points between thousands, as no number shows that its point is a decimal one.
  bool may_group_thousands = false;

  std::int64_t num_rows() const { return cells->num_rows() - std::ssize(blank_rows); }

  /// The number that a user would give a row of the cells.
  std::int64_t row_number(std::int64_t row) const {
    std::int64_t number = first_row + row;
    for (const std::int64_t skipped : skipped_rows) number += skipped <= number ? 1 : 0;
    return number;
  }
};

/// The format is told by the contents.
TableFile read_table_file(const std::filesystem::path& path, const TableOptions& options);

}  // namespace fulmen::detail
