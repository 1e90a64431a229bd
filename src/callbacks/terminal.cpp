#include "callbacks/terminal.h"

#include <algorithm>
#include <iostream>
#include <numeric>
#include <sys/ioctl.h>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "core/environment.h"
#include "core/text.h"

namespace fulmen::detail {

bool stdout_is_terminal() {
  return isatty(STDOUT_FILENO) != 0 && variable("TERM") != "dumb";
}

int terminal_columns() {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

bool terminal_has_unicode() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    if (const std::optional<std::string> locale = variable(name)) {
      return stdout_is_terminal() && locale->ends_with('8');
    }
  }
  return false;
}

std::string styled(std::string_view style, const std::string& text) {
  return stdout_is_terminal() && !variable("NO_COLOR") ? concat("\033[", style, 'm', text, "\033[0m") : text;
}

std::string shorten(std::string text, int width) {
  if (text.empty() || display_width(text) <= width) return text;
  std::size_t end = 0;
  for (int used = display_width(text.substr(0, 1)); used < width;
       used += display_width(text.substr(end, 1))) {
    ++end;
  }
  text.resize(end);
  return width <= 0 ? "" : text + (terminal_has_unicode() ? "…" : "~");
}

std::string table(std::vector<std::vector<std::string>> rows, std::size_t text_columns) {
  std::vector<int> widths(rows.front().size());
  for (auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], display_width(row[i] = printable(row[i])));
    }
  }
  const auto total = [&] {
    return std::accumulate(widths.begin(), widths.end(), 2 * (static_cast<int>(widths.size()) - 1));
  };
  while (stdout_is_terminal() && total() > terminal_columns()) {
    const auto widest =
        std::max_element(widths.begin(), widths.begin() + static_cast<std::ptrdiff_t>(text_columns));
    if (*widest <= 3) break;
    --*widest;
  }

  std::string text;
  for (const auto& row : rows) {
    std::string line;
    for (std::size_t i = 0; i < row.size(); ++i) {
      const std::string cell = shorten(row[i], widths[i]);
      const std::string padding(static_cast<std::size_t>(widths[i] - display_width(cell)), ' ');
      line += (i == 0 ? "" : "  ") + (i < text_columns ? cell + padding : padding + cell);
    }
    if (&row != &rows.front()) {
      text += line + '\n';
      continue;
    }
    std::string rule;
    for (int i = 0; i < total(); ++i) rule += terminal_has_unicode() ? "─" : "-";
    text += styled("1", line) + '\n' + styled("2", rule) + '\n';
  }
  return text;
}

std::string count_text(std::int64_t count) {
  std::string text = concat(count);
  for (auto place = std::ssize(text) - 3; place > 0; place -= 3) {
    text.insert(static_cast<std::size_t>(place), 1, ',');
  }
  return text;
}

void print(std::string_view text) {
  std::cout << text << std::flush;
}

}  // namespace fulmen::detail
