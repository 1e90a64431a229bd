#include "plugins/callbacks/terminal.h"

#include <iostream>
#include <sys/ioctl.h>
#include <unistd.h>

#include <fulmen/core/error.h>

#include "base/core/environment.h"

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

std::string_view terminal_ellipsis() {
  return terminal_has_unicode() ? "…" : "~";
}

std::string terminal_table(TableRows rows, std::size_t text_columns) {
  TableLayout layout{.ellipsis = terminal_ellipsis(), .text_columns = text_columns};
  if (stdout_is_terminal()) layout.max_width = terminal_columns();
  const std::vector<std::string> lines = table_lines(std::move(rows), layout);
  std::string rule;
  for (int i = 0; i < display_width(lines.front()); ++i) rule += terminal_has_unicode() ? "─" : "-";
  std::string text = styled("1", lines.front()) + '\n' + styled("2", rule) + '\n';
  for (std::size_t i = 1; i < lines.size(); ++i) text += lines[i] + '\n';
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
