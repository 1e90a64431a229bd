#include "data/tables/csv_layout.h"

#include <algorithm>
#include <set>
#include <span>

#include <arrow/csv/parser.h>

#include "data/tables/arrow_results.h"
#include "data/tables/cell_text.h"

namespace fulmen::detail {
namespace {

constexpr std::size_t sampled_rows = 50;

struct SampledRow {
  std::vector<std::string> cells;
  std::int64_t number = 0;
  /// Where it begins and ends in the text.
  std::size_t begin = 0;
  std::size_t end = 0;
};

/// The first rows that are neither skipped nor blank.
std::vector<SampledRow> first_rows(std::string_view text, char delimiter, const TableOptions& options) {
  std::vector<SampledRow> rows;
  std::size_t begin = 0;
  for (std::int64_t number = 1; begin < text.size() && rows.size() < sampled_rows; ++number) {
    arrow::csv::BlockParser parser(parse_options(delimiter, options), -1, -1, /*max_num_rows=*/1);
    std::uint32_t length = 0;
    expect_ok(parser.ParseFinal(text.substr(begin, longest_row), &length));
    SampledRow row{.cells = {}, .number = number, .begin = begin, .end = begin + length};
    if (number > options.skip_rows && !is_blank_row(text.substr(begin, length), delimiter)) {
      expect_ok(parser.VisitLastRow([&](const std::uint8_t* cell, std::uint32_t size, auto...) {
        row.cells.push_back(name_in({reinterpret_cast<const char*>(cell), size}));
        return arrow::Status::OK();
      }));
      rows.push_back(std::move(row));
    }
    begin += length;
  }
  return rows;
}

bool is_number(const std::string& cell) {
  return number_in(cell) || has_decimal_comma(cell);
}

bool has_a_number(const SampledRow& row) {
  return std::ranges::any_of(row.cells, is_number);
}

/// A single column of text has blanks too, but no numbers between them in every row.
bool is_aligned_by_blanks(std::string_view text, const TableOptions& options) {
  const std::vector<SampledRow> lines = first_rows(text, '\t', options);
  if (lines.size() < 2) return false;
  const FileBytes start =
      with_single_spaces(text.substr(0, lines.back().end), options.quoting.value_or(true));
  const std::vector<SampledRow> rows = first_rows(start, ' ', options);
  return rows.size() > 1 && rows.front().cells.size() > 1 &&
         std::all_of(rows.begin() + 1, rows.end(), [&](const SampledRow& row) {
           const std::size_t more = row.cells.size() - rows.front().cells.size();
           return (more == 0 || (more == 1 && start[row.begin] == '"')) &&
                  std::ranges::any_of(row.cells,
                                      [](const std::string& cell) { return number_in(cell).has_value(); });
         });
}

/// The delimiter that divides all the first rows alike. If there is none, it is the one that comes nearest,
/// and the row that does not fit is reported later.
char choose_delimiter(std::string_view text, const TableOptions& options) {
  if (!options.delimiter.empty()) return options.delimiter.front();
  std::string fitting;
  std::pair<std::int64_t, char> nearest = {0, '\t'};
  for (const char delimiter : {',', ';', '\t'}) {
    if (options.decimal_point == std::string(1, delimiter)) continue;
    const std::vector<SampledRow> rows = first_rows(text, delimiter, options);
    const auto divided =
        std::ranges::count_if(rows, [](const SampledRow& row) { return row.cells.size() > 1; });
    const auto like_first = [&](const SampledRow& row) {
      return row.cells.size() == rows.front().cells.size();
    };
    if (divided > 0 && std::ranges::all_of(rows, like_first)) fitting += delimiter;
    if (divided > nearest.first) nearest = {divided, delimiter};
  }
  if (fitting.size() > 1) {
    throw Error("more than one of comma, semicolon and tab divides all its rows alike; set delimiter");
  }
  if (!fitting.empty()) return fitting.front();
  return is_aligned_by_blanks(text, options) ? ' ' : nearest.second;
}

/// Excel takes a first line such as "sep=;" for the delimiter.
void take_declared_delimiter(FileBytes& text, TableOptions& options) {
  const std::size_t quote = text.starts_with('"') ? 1 : 0;
  const std::size_t end = text.find_first_of("\r\n");
  if (end != 5 + (2 * quote) || lower_case(std::string(std::string_view(text).substr(quote, 4))) != "sep=")
    return;
  if (options.delimiter.empty() && text[quote + 4] > 0 && text[quote + 4] != '"')
    options.delimiter = text[quote + 4];
  text.erase(0, end);
}

/// Returns the delimiter, which the comments must not decide.
char remove_comments(FileBytes& text, const TableOptions& options) {
  const bool quoting = options.quoting.value_or(true);
  const std::vector<LineSpan> lines =
      options.comments.value_or(true) ? marked_lines(text, quoting) : std::vector<LineSpan>();
  if (lines.empty()) return choose_delimiter(text, options);
  FileBytes plain = without_lines(text, lines);
  const char delimiter = choose_delimiter(plain, options);
  const auto rows_in = [&](std::string_view part, const TableOptions& how) {
    return delimiter == ' ' ? first_rows(with_single_spaces(part.substr(0, longest_row), quoting), ' ', how)
                            : first_rows(part, delimiter, how);
  };
  const std::vector<SampledRow> rows = rows_in(plain, options);
  if (options.comments) {
    text = std::move(plain);
    return delimiter;
  }
  if (rows.empty()) return choose_delimiter(text, options);

  // NumPy writes its header as the last of the comments above the data.
  std::size_t leading = 0;
  for (std::size_t done = 0; leading < lines.size(); ++leading) {
    if (!trimmed(std::string_view(text).substr(done, lines[leading].begin - done)).empty()) break;
    done = lines[leading].begin + lines[leading].size;
  }
  std::vector<LineSpan> comments;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    std::string_view line = std::string_view(text).substr(lines[i].begin, lines[i].size);
    const bool is_spaced = line.starts_with("# ");
    if (is_spaced) line.remove_prefix(2);
    const std::vector<SampledRow> own = rows_in(line, {.quoting = options.quoting});
    const bool fits = !own.empty() && own.front().cells.size() == rows.back().cells.size();
    const bool is_header = i + 1 == leading && options.column_names.empty() &&
                           options.header.value_or(true) && has_a_number(rows.front());
    if (fits && is_spaced && is_header) {
      comments.push_back({lines[i].begin, 2});
    } else if (!fits || (is_spaced && (i < leading || delimiter == ' '))) {
      comments.push_back(lines[i]);
    }
  }
  text = without_lines(text, comments);
  return delimiter;
}

/// Gives the header as many names as the rows have cells, where it is plain why it has another number.
void even_out_header(std::vector<std::string>& names, std::span<const SampledRow> rows, std::string_view text,
                     bool is_quoted) {
  if (rows.empty()) return;
  const std::size_t cells = rows.front().cells.size();
  if (!std::ranges::all_of(rows, [&](const SampledRow& row) { return row.cells.size() == cells; })) return;
  while (names.size() > cells && names.back().empty()) names.pop_back();
  if (names.size() + 1 != cells || (names.size() == 1 && !is_quoted)) return;  // One cell may be a title.

  // R leaves out the name of the rows' names, which differ from each other.
  std::set<std::string> labels;
  const bool has_labels = std::ranges::all_of(rows, [&](const SampledRow& row) {
    const std::string& label = row.cells.front();
    return labels.insert(label).second &&
           (text[row.begin] == '"' || label == concat(labels.size()) || has_letters(label));
  });
  if (std::ranges::all_of(rows, [](const SampledRow& row) { return row.cells.back().empty(); })) {
    names.emplace_back();
  } else if (has_labels) {
    names.emplace(names.begin());
  }
}

bool looks_like_data(const std::vector<std::string>& names, std::span<const SampledRow> rows) {
  std::vector<double> numbers;
  std::size_t words_over_numbers = 0;
  std::size_t recurring = 0;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const auto is_below = [&](const auto& holds) {
      return std::ranges::any_of(rows, [&](const SampledRow& row) {
        return i < row.cells.size() && row.cells != names && holds(row.cells[i]);
      });
    };
    if (names[i].empty() || spells_missing(names[i])) continue;
    if (is_number(names[i])) {
      numbers.push_back(number_in(names[i]).value_or(NAN));
    } else if (has_letters(names[i]) && is_below(is_number)) {
      ++words_over_numbers;
    } else if (is_below([&](const std::string& cell) { return cell == names[i]; })) {
      ++recurring;
    }
  }
  // pandas numbers the columns of a frame that has no names, and years count up too.
  const bool counts_up =
      std::ranges::adjacent_find(numbers, [](double a, double b) { return b != a + 1; }) == numbers.end();
  const bool has_digits_only = std::ranges::none_of(
      names, [](const std::string& name) { return is_number(name) && name.find('.') != std::string::npos; });
  if (counts_up && has_digits_only && numbers.size() > 1 &&
      (numbers.front() == 0 || numbers.size() > 2 || numbers.front() > 1000))
    return false;
  return words_over_numbers == 0 && (!numbers.empty() || (recurring > 1 && 2 * recurring > names.size()));
}

}  // namespace

arrow::csv::ParseOptions parse_options(char delimiter, const TableOptions& given) {
  arrow::csv::ParseOptions options;
  options.delimiter = delimiter;
  options.quoting = given.quoting.value_or(true);
  options.ignore_empty_lines = false;  // So that rows keep their numbers.
  return options;
}

bool is_blank_row(std::string_view text, char delimiter) {
  return std::ranges::all_of(text, [=](char c) {
    return c == delimiter || std::string_view(" \t\r\n\"").find(c) != std::string_view::npos;
  });
}

std::string_view find_layout(FileBytes& text, TableFile& file) {
  TableOptions& options = file.options;
  take_declared_delimiter(text, options);
  file.delimiter = remove_comments(text, options);
  if (file.delimiter == ' ') text = with_single_spaces(text, options.quoting.value_or(true));
  const std::vector<SampledRow> rows = first_rows(text, file.delimiter, options);
  if (rows.empty())
    throw Error(options.skip_rows > 0 ? "it has no rows after skip_rows; lower that" : "it is empty");

  const SampledRow& first = rows.front();
  const bool has_header = options.header.value_or(options.column_names.empty());
  file.first_row = first.number + (has_header ? 1 : 0);
  file.names = options.column_names;
  if (file.names.empty() && !has_header) {
    for (std::size_t i = 0; i < first.cells.size(); ++i) file.names.push_back(concat(i));
  } else if (file.names.empty()) {
    file.names = first.cells;
    const auto below = std::span(rows).subspan(1);
    even_out_header(file.names, below, text, /*is_quoted=*/text[first.begin] == '"');
    if (!options.header && looks_like_data(file.names, below)) {
      throw Error("its first row (", printable(join(file.names)),
                  ") looks like data; if it is, set column_names, or header to false, and otherwise set "
                  "header to true");
    }
  }
  return std::string_view(text).substr(has_header ? first.end : first.begin);
}

}  // namespace fulmen::detail
