#include "base/core/table.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <span>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

constexpr std::string_view column_gap = "  ";
constexpr int narrowest_column = 3;

std::vector<int> column_widths(const TableRows& rows, const TableLayout& layout) {
  std::vector<int> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], display_width(row[i]));
  }
  const auto gaps = static_cast<int>(std::ssize(column_gap) * (std::ssize(widths) - 1));
  const std::span text = std::span(widths).first(std::min(layout.text_columns, widths.size()));
  while (!text.empty() && std::accumulate(widths.begin(), widths.end(), gaps) > layout.max_width) {
    int& widest = *std::ranges::max_element(text);
    if (widest <= narrowest_column) break;
    --widest;
  }
  return widths;
}

}  // namespace

int display_width(std::string_view text) {
  int width = 0;
  for (const unsigned char byte : text) {
    if (std::countl_one(byte) == 1) continue;  // It continues a character.
    width +=
        (byte >= 0xe3 && byte <= 0xed) || byte >= 0xf0 ? 2 : 1;  // East Asian scripts and emoji, near enough.
  }
  return width;
}

std::string shorten(std::string text, int width, std::string_view ellipsis) {
  if (text.empty() || display_width(text) <= width) return text;
  std::size_t end = 0;
  for (int used = display_width(text.substr(0, 1)); used < width;
       used += display_width(text.substr(end, 1))) {
    ++end;
  }
  text.resize(end);
  return width <= 0 ? "" : text.append(ellipsis);
}

std::vector<std::string> table_lines(TableRows rows, const TableLayout& layout) {
  for (auto& row : rows) std::ranges::transform(row, row.begin(), printable);
  const std::vector<int> widths = column_widths(rows, layout);
  std::vector<std::string> lines;
  for (const auto& row : rows) {
    std::string& line = lines.emplace_back();
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shorten(row[i], widths[i], layout.ellipsis);
      const std::string padding(static_cast<std::size_t>(widths[i] - display_width(cell)), ' ');
      line.append(i < layout.text_columns ? cell + padding : padding + cell).append(column_gap);
    }
    line.erase(line.find_last_not_of(' ') + 1);
  }
  return lines;
}

std::string table_text(TableRows rows) {
  std::string text;
  for (const std::string& line : table_lines(std::move(rows), {})) text += line + '\n';
  return text;
}

}  // namespace fulmen::detail
