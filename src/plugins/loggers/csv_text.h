#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

// The text of metrics.csv. A row holds its filled cells only, so an empty one costs no more than its comma.
namespace fulmen::detail {

/// The header's cells after epoch and step.
using CsvColumns = std::set<std::string>;
/// Pairs of a header's cell and a value.
using CsvRow = std::vector<std::pair<std::string, std::string>>;

/// Different for each name, and neither "epoch" nor "step".
std::string header_cell(std::string name);

/// The reverse.
std::string name_in_header(std::string_view cell);

/// Reads what a spreadsheet or an editor may have saved since it was written.
class CsvReader {
 public:
  explicit CsvReader(std::string_view text);

  /// Whether the text is empty, or has the columns epoch and step.
  bool readable() const { return readable_; }
  CsvColumns columns() const;
  std::optional<CsvRow> next_row();
  /// Whether `next_row` has left out a last line that was cut short.
  bool truncated() const { return truncated_; }

 private:
  struct Line {
    std::vector<std::pair<std::size_t, std::string_view>> filled;
    std::size_t cells = 0;
    bool ended = false;
  };
  Line take_line();

  std::string_view text_;
  std::vector<std::string> header_;
  bool readable_ = true;
  bool truncated_ = false;
};

/// Writes rows under one header.
class CsvWriter {
 public:
  explicit CsvWriter(const CsvColumns& columns);

  const std::string& header() const { return header_; }
  bool has_columns_for(const CsvRow& row) const;
  /// Cells that have no column are left out.
  void write(const CsvRow& row, std::string& out) const;
  /// Returns how many rows there were.
  std::int64_t copy(CsvReader& from, std::string& out, std::int64_t most = INT64_MAX) const;

 private:
  std::string header_;
  std::map<std::string, std::size_t> column_index_;
};

}  // namespace fulmen::detail
