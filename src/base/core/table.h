#pragma once

#include <limits>
#include <string>
#include <string_view>
#include <vector>

// Text in columns.
namespace fulmen::detail {

using TableRows = std::vector<std::vector<std::string>>;

/// The columns that UTF-8 text takes on a terminal.
int display_width(std::string_view text);

/// Shortens text to that `display_width`. The `ellipsis` is one column wide, and marks what is missing.
std::string shorten(std::string text, int width, std::string_view ellipsis);

struct TableLayout {
  std::string_view ellipsis = "~";
  /// Columns of text shrink until a line fits.
  int max_width = std::numeric_limits<int>::max();
  /// This many are set left. The others are numbers, and are set right.
  std::size_t text_columns = std::numeric_limits<std::size_t>::max();
};

/// A line for each row, with its cells made printable. No line ends in a blank.
std::vector<std::string> table_lines(TableRows rows, const TableLayout& layout);

/// Those lines with the default layout, each with its newline.
std::string table_text(TableRows rows);

}  // namespace fulmen::detail
