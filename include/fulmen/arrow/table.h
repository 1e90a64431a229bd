#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <ATen/core/Tensor.h>

#include <fulmen/core/fields.h>
#include <fulmen/core/options.h>

// Tables from CSV, TSV, Parquet and Arrow files. Link `fulmen::arrow`.
namespace fulmen {

namespace detail {
struct TableFile;
}

/// How to read a CSV or TSV file, where the file leaves that open.
struct TableOptions {
  /// The names of the columns, for a file that has no header.
  std::vector<std::string> column_names = {};
  /// `"."` or `","`. By default it is the point, and a number such as 1.234 is refused in a file with decimal
  /// commas.
  std::string decimal_point = {};
  /// The character between cells. By default it is the comma, the semicolon or the tab, whichever fits.
  std::string delimiter = {};
  /// A name that iconv knows, such as `"windows-1252"` or `"UTF-16"`.
  std::string encoding = "UTF-8";
  /// More values that stand for a missing one, such as `"?"` or `"-999"`. This is for files of any format.
  std::vector<std::string> missing_values = {};
  /// Whether quotes enclose cells, or are plain text. By default they enclose cells, and one that seems to
  /// take in whole rows is reported.
  std::optional<bool> quoting = std::nullopt;
  /// The last lines to leave out, blank ones not counted. Unless it is set, a last row that starts with
  /// "Total" is refused.
  std::optional<Count> skip_footer = std::nullopt;
  /// The rows above the header, blank ones included.
  Count skip_rows = 0;
  FULMEN_FIELDS(column_names, decimal_point, delimiter, encoding, missing_values, quoting, skip_footer,
                skip_rows)
};

struct NumberOptions {
  /// Whether a missing value becomes NaN. If not, it is an error.
  bool allow_missing = false;
  /// `torch::kFloat` or `torch::kDouble`. float32 rounds whole numbers past 16,777,216.
  at::ScalarType dtype = at::kFloat;
};

struct Classes {
  /// An int64 for each row: the place of its class among the names.
  at::Tensor numbers;
  std::vector<std::string> names;
};

/// Rows in memory, cheap to copy. A column's name may be given in any letter case. An error names the file,
/// the row, the column and the cell's text. The rows of a CSV file are counted as a spreadsheet shows them.
class Table {
 public:
  std::int64_t num_rows() const;
  /// Those of the first file.
  const std::vector<std::string>& column_names() const;

  /// A row for each sample. Integers, decimals and booleans give one column, and equally long lists several.
  at::Tensor numbers(const std::vector<std::string>& columns, const NumberOptions& options = {}) const;

  /// The column's distinct values, sorted as numbers if all are numbers and as text if not. With `known`,
  /// such as another table's names, the classes are those, and any other value is an error.
  Classes classes(const std::string& column, const std::vector<std::string>& known = {}) const;

 private:
  friend Table read_table(const std::filesystem::path& path, const TableOptions& options);
  explicit Table(std::vector<std::shared_ptr<const detail::TableFile>> files) : files_(std::move(files)) {}

  std::vector<std::shared_ptr<const detail::TableFile>> files_;
};

/// Reads a file, or those in a folder and below it in the order of their names. A CSV or TSV file may be
/// gzipped.
Table read_table(const std::filesystem::path& path, const TableOptions& options = {});

}  // namespace fulmen
