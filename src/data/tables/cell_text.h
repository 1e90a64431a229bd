#pragma once

#include <optional>
#include <string>
#include <string_view>

// What the text of a cell means.
namespace fulmen::detail {

std::string_view trimmed(std::string_view text);
/// The same, and without quotes that follow a space, which Arrow takes for text.
std::string_view unpadded(std::string_view text);

/// Empty unless all of `text` is a number with that decimal point.
std::optional<double> number_in(std::string_view text, char decimal_point = '.');
std::optional<bool> truth_in(std::string_view text);
/// Whether it is one of the usual spellings, such as NA or null.
bool spells_missing(std::string_view text);

/// Whether it is a number only if a comma is its decimal point.
bool has_decimal_comma(std::string_view text);
/// Whether it is a whole number if the point separates thousands, as 1.234 is.
bool may_have_thousands_point(std::string_view text);

/// As in 1.234.567,8.
std::optional<double> number_with_thousands_points(std::string_view text);

/// In any way that people write one, as in 12%, $1,250.50 or 1.250,5.
bool is_written_as_number(std::string_view text);

/// Anything beyond ASCII counts as one.
bool has_letters(std::string_view text);

/// A header's or a class's name: without blanks around it, and with "\n" for each line break.
std::string name_in(std::string_view text);

/// In quotes, and cut short if it is long.
std::string shown_cell(std::string_view text);

}  // namespace fulmen::detail
