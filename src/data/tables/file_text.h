#pragma once

#include <string>
#include <vector>

#include <arrow/stl_allocator.h>

// The text of a table's file, before it is divided into cells.
namespace fulmen::detail {

/// Arrow's allocator takes large pages from the system, which saves a fault for each small one.
using FileBytes = std::basic_string<char, std::char_traits<char>, arrow::stl::allocator<char>>;

inline constexpr std::int32_t longest_row = 16U << 20U;
inline constexpr std::string_view table_formats = "CSV, TSV, JSON Lines, Parquet or Arrow";

/// In UTF-8, and without a BOM.
FileBytes decoded(FileBytes bytes, const std::string& encoding);

void remove_footer(FileBytes& text, std::int64_t lines);
/// Puts one space in place of each run of blanks between cells.
FileBytes with_single_spaces(std::string_view text, bool quoting);

struct LineSpan {
  std::size_t begin = 0;
  std::size_t size = 0;
};
/// The lines that start with "#", unless that is within quotes.
std::vector<LineSpan> marked_lines(std::string_view text, bool quoting);
/// Leaves blank lines, so that rows keep their numbers.
FileBytes without_lines(std::string_view text, const std::vector<LineSpan>& lines);

}  // namespace fulmen::detail
