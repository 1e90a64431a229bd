#include "data/tables/file_text.h"

#include <iconv.h>

#include <arrow/util/utf8.h>
#include <c10/util/ScopeExit.h>

#include "base/core/text.h"
#include "data/tables/cell_text.h"

namespace fulmen::detail {
namespace {

FileBytes converted_to_utf8(FileBytes& bytes, const std::string& encoding) {
  iconv_t converter = iconv_open("UTF-8", encoding.c_str());
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    throw Error("the encoding ", shown_cell(encoding), " is not known; `iconv --list` has the names");
  }
  const auto release = c10::make_scope_exit([&] { iconv_close(converter); });
  FileBytes text(4 * bytes.size(), '\0');
  char* from = bytes.data();
  char* to = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  if (unread > 0)
    throw Error("its byte ", bytes.size() - unread, " is not ", encoding, "; set encoding to the file's");
  text.resize(text.size() - room);
  return text;
}

bool ends_line(char c) {
  return c == '\n' || c == '\r';
}

}  // namespace

FileBytes decoded(FileBytes bytes, const std::string& encoding) {
  if (lower_case(encoding) != "utf-8") bytes = converted_to_utf8(bytes, encoding);
  if (bytes.find('\0') != std::string::npos) {
    throw Error("it is no text in ", encoding, ", and in none of the formats ", table_formats,
                R"(; save it as one of those, or if it is text, set encoding to "UTF-16")");
  }
  arrow::util::InitializeUTF8();
  if (!arrow::util::ValidateUTF8(bytes)) {
    std::istringstream lines{std::string(bytes)};
    std::string line;
    std::int64_t number = 1;
    while (std::getline(lines, line) && is_utf8(line)) ++number;
    throw Error("its line ", number, ", ", shown_cell(line),
                R"(, is not UTF-8; set encoding to the file's, such as "windows-1252")");
  }
  if (bytes.starts_with("\ufeff")) bytes.erase(0, 3);
  return bytes;
}

void remove_footer(FileBytes& text, std::int64_t lines) {
  for (; lines > 0 && !text.empty(); --lines) {
    const std::size_t line_break = text.find_last_of("\r\n", text.find_last_not_of(",; \t\r\n\""));
    text.resize(line_break == std::string::npos ? 0 : line_break);
  }
}

FileBytes with_single_spaces(std::string_view text, bool quoting) {
  FileBytes spaced;
  bool is_quoted = false;
  bool has_gap = false;
  for (const char c : text) {
    if (!is_quoted && (c == ' ' || c == '\t')) {
      has_gap = !spaced.empty() && !ends_line(spaced.back());
      continue;
    }
    if (std::exchange(has_gap, false) && !ends_line(c)) spaced += ' ';
    if (quoting && c == '"') is_quoted = !is_quoted;
    spaced += c;
  }
  return spaced;
}

std::vector<LineSpan> marked_lines(std::string_view text, bool quoting) {
  std::vector<LineSpan> lines;
  std::size_t counted = 0;
  std::int64_t quotes = 0;
  for (std::size_t mark = text.find('#'); mark != std::string_view::npos; mark = text.find('#', mark + 1)) {
    if (mark > 0 && !ends_line(text[mark - 1])) continue;
    if (quoting) quotes += std::ranges::count(text.substr(counted, mark - counted), '"');
    counted = mark;
    if (quotes % 2 != 0) continue;
    counted = std::min(text.find_first_of("\r\n", mark), text.size());
    lines.push_back({mark, counted - mark});
  }
  return lines;
}

FileBytes without_lines(std::string_view text, const std::vector<LineSpan>& lines) {
  FileBytes rest;
  std::size_t done = 0;
  for (const auto& [begin, size] : lines) {
    rest += text.substr(done, begin - done);
    done = begin + size;
  }
  rest += text.substr(done);
  return rest;
}

}  // namespace fulmen::detail
