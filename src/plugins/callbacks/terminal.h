#pragma once

#include <string>
#include <string_view>

#include "base/core/table.h"

// Text for standard output, whether that is a terminal of any width or a file.
namespace fulmen::detail {

bool stdout_is_terminal();
/// 80 if it is not a terminal.
int terminal_columns();
bool terminal_has_unicode();

/// Wraps `text` in an ANSI style, unless standard output is no terminal or NO_COLOR is set.
std::string styled(std::string_view style, const std::string& text);

/// For `shorten`.
std::string_view terminal_ellipsis();

/// The first row is the heading. The first `text_columns` are set left and shrink to fit; the others are
/// numbers.
std::string terminal_table(TableRows rows, std::size_t text_columns = 1);

/// With thousands separated: "1,234,567".
std::string count_text(std::int64_t count);

void print(std::string_view text);

}  // namespace fulmen::detail
