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

// Tables from CSV, TSV, JSON Lines, Parquet and Arrow files. Link `fulmen::arrow`.
namespace fulmen {

namespace detail {
struct TableFile;
}

/// How to read a CSV or TSV file, where the file leaves that open.
struct TableOptions {
  /// The names of the columns, for a file that has no header.
  std::vector<std::string> column_names = {};
  /// Whether each line that starts with "#" is a comment. By default, it is unless it has the cells of a row.
  std::optional<bool> comments = std::nullopt;
  /// `"."` or `","`. By default it is the point, and a number such as 1.234 is refused in a file with decimal
  /// commas.
  std::string decimal_point = {};
  /// The character between cells. `" "` stands for any run of blanks. By default it is the comma, the
  /// semicolon, the tab or that, whichever fits.
  std::string delimiter = {};
  /// A name that iconv knows, such as `"windows-1252"` or `"UTF-16"`.
  std::string encoding = "UTF-8";
  /// Whether the first row has the columns' names. If not, they are "0", "1" and so on. Unless it is set, a
  /// first row that looks like data is refused.
  std::optional<bool> header = std::nullopt;
  /// Whether a row of empty cells that has data below it is a sample, whose values are all missing.
  bool keep_empty_rows = false;
  /// More values that stand for a missing one, such as `"?"` or `"-999"`. This is for files of any format.
  std::vector<std::string> missing_values = {};
  /// Whether quotes enclose cells, or are plain text. By default they enclose cells, and one that seems to
  /// take in whole rows is refused.
  std::optional<bool> quoting = std::nullopt;
  /// The last lines to leave out, blank ones not counted. Unless it is set, a last row that starts with
  /// "Total" is refused.
  std::optional<Count> skip_footer = std::nullopt;
  /// The rows above the header, blank ones included.
  Count skip_rows = 0;
  FULMEN_FIELDS(column_names, comments, decimal_point, delimiter, encoding, header, keep_empty_rows,
                missing_values, quoting, skip_footer, skip_rows)
};

struct NumberOptions {
  /// Whether a missing value becomes NaN. If not, it is an error.
  bool allow_missing = false;
  /// `torch::kFloat`, `torch::kDouble` or `torch::kLong`. float32 rounds whole numbers past 16,777,216.
  at::ScalarType dtype = at::kFloat;
};

struct Classes {
  /// An int64 for each row: the place of its class among the names.
  at::Tensor numbers;
  /// The classes, from number 0 on.
  std::vector<std::string> names;
};

/// Rows in memory, cheap to copy. A column's name may be given in any letter case. An error names the file,
/// the row, the column and the cell's text. The rows of a CSV file are counted as a spreadsheet shows them.
class Table {
 public:
  /// The rows, without the header.
  std::int64_t num_rows() const;
  /// Those of the first file.
  const std::vector<std::string>& column_names() const;

  /// Those without the ones that only number the rows: an unnamed column, and the index of a pandas frame.
  std::vector<std::string> data_columns() const;
  /// The column's name as the first file spells it. Throws if there is no such column.
  const std::string& spelling_of(const std::string& column) const;

  /// Whether the column is meant to hold numbers, even if a few of its cells are none.
  bool has_numbers(const std::string& column) const;
  /// A row for each sample. Integers, decimals and booleans give one column, and equally long lists several.
  at::Tensor numbers(const std::vector<std::string>& columns, const NumberOptions& options = {}) const;

  /// The column's distinct values, sorted as numbers if all are numbers and as text if not. With `known`,
  /// such as another table's names, the classes are those, and any other value is an error.
  Classes classes(const std::string& column, const std::vector<std::string>& known = {}) const;
  /// The same, but a missing value is the class "".
  Classes categories(const std::string& column) const;
  /// Each row's cell as it stands. It is empty for a missing value.
  std::vector<std::string> text(const std::string& column) const;

 private:
  friend Table read_table(const std::filesystem::path& path, const TableOptions& options);
  explicit Table(std::vector<std::shared_ptr<const detail::TableFile>> files) : files_(std::move(files)) {}

  std::vector<std::shared_ptr<const detail::TableFile>> files_;
};

/// Reads a file, or those in a folder and below it in the order of their names. A file of text may be
/// gzipped.
Table read_table(const std::filesystem::path& path, const TableOptions& options = {});

/// A column to write: a tensor of one dimension, or else text.
struct TableColumn {
  /// Its header.
  std::string name;
  /// Its values, if they are numbers.
  at::Tensor numbers = {};
  /// Its values otherwise.
  std::vector<std::string> text = {};
};

/// The columns must be equally long. The file appears whole or not at all.
void write_parquet(const std::vector<TableColumn>& columns, const std::filesystem::path& path);

}  // namespace fulmen
