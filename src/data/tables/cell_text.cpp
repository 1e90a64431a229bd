#include "data/tables/cell_text.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <arrow/util/value_parsing.h>

#include "base/core/text.h"

namespace fulmen::detail {

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view no_break_space = "\u00a0";
  const auto is_blank = [](char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; };
  while (!text.empty() && (is_blank(text.front()) || text.starts_with(no_break_space))) {
    text.remove_prefix(is_blank(text.front()) ? 1 : no_break_space.size());
  }
  while (!text.empty() && (is_blank(text.back()) || text.ends_with(no_break_space))) {
    text.remove_suffix(is_blank(text.back()) ? 1 : no_break_space.size());
  }
  return text;
}

std::string_view unpadded(std::string_view text) {
  const std::string_view inner = trimmed(text);
  const bool is_quoted =
      text.starts_with(' ') && inner.starts_with('"') && inner.find('"', 1) == inner.size() - 1;
  return is_quoted ? trimmed(inner.substr(1, inner.size() - 2)) : inner;
}

std::optional<double> number_in(std::string_view text, char decimal_point) {
  if (text.starts_with('+') && !text.starts_with("+-")) text.remove_prefix(1);
  double number = 0;
  if (text.empty() ||
      !arrow::internal::StringToFloat(std::to_address(text.begin()), text.size(), decimal_point, &number))
    return std::nullopt;
  const bool has_overflowed = std::isinf(number) && text.find_first_of("iI") == std::string_view::npos;
  return has_overflowed ? std::nullopt : std::optional(number);
}

std::optional<bool> truth_in(std::string_view text) {
  const std::string word = lower_case(std::string(text));
  return word == "true" || word == "false" ? std::optional(word == "true") : std::nullopt;
}

bool spells_missing(std::string_view text) {
  constexpr std::array<std::string_view, 7> spellings = {"#n/a", "<na>", "n/a", "na", "nan", "none", "null"};
  return std::ranges::count(spellings, lower_case(std::string(text))) > 0;
}

bool has_decimal_comma(std::string_view text) {
  return !number_in(text) && number_in(text, ',');
}

bool may_have_thousands_point(std::string_view text) {
  if (text.starts_with('-')) text.remove_prefix(1);
  const std::size_t point = text.find('.');
  return point >= 1 && point <= 3 && text.size() == point + 4 && !text.starts_with('0');
}

std::optional<double> number_with_thousands_points(std::string_view text) {
  const std::size_t end = std::min(text.find(','), text.size());
  const std::size_t first = text.find('.');
  if (first >= end || (end - first) % 4 != 0 || !may_have_thousands_point(text.substr(0, first + 4)))
    return std::nullopt;
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool divides = i >= first && i < end && (i - first) % 4 == 0;
    if (divides != (text[i] == '.')) return std::nullopt;
    if (!divides) plain += text[i];
  }
  return number_in(plain, ',');
}

bool is_written_as_number(std::string_view text) {
  if (number_in(text)) return true;
  std::string bare(text);
  std::erase_if(bare, [](char c) { return c == '$' || c == '%'; });
  std::string swapped = bare;
  for (char& c : swapped) c = c == '.' || c == ',' ? static_cast<char>('.' + ',' - c) : c;
  return number_in(trimmed(bare)) || has_decimal_comma(trimmed(bare)) || number_with_thousands_points(bare) ||
         number_with_thousands_points(swapped);
}

bool has_letters(std::string_view text) {
  return std::ranges::any_of(
      text, [](unsigned char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c > 127; });
}

std::string name_in(std::string_view text) {
  std::string name;
  char before = 0;
  for (const char c : unpadded(text)) {
    if (c != '\n' || before != '\r') name += c == '\r' ? '\n' : c;
    before = c;
  }
  return name;
}

std::string shown_cell(std::string_view text) {
  constexpr std::size_t most = 60;
  return concat('"', printable(text.substr(0, most)), text.size() > most ? "...\"" : "\"");
}

}  // namespace fulmen::detail
