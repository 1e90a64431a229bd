#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include <torch/types.h>

#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "data/tables/cell_text.h"
#include "data/tables/column.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;
using detail::concat;

std::vector<fs::path> tables_under(const fs::path& folder) {
  static const std::set<std::string> extensions = {".arrow",  ".csv",     ".feather", ".jsonl",
                                                   ".ndjson", ".parquet", ".pq",      ".tsv"};
  for (const auto& [record, kind] : {std::pair("_delta_log", "Delta Lake"), {".hoodie", "Hudi"}}) {
    if (!fs::exists(folder / record)) continue;
    throw Error("the folder ", folder, " is a ", kind,
                " table, which keeps files whose rows have been removed; export its present rows as Parquet");
  }
  std::vector<fs::path> tables;
  std::vector<fs::path> others;
  for (const fs::path& file : detail::files_under(folder)) {
    // Spark and Hive start the names of their own records and unfinished files with an underscore.
    if (std::ranges::any_of(file.lexically_relative(folder),
                            [](const fs::path& name) { return name.native().starts_with('_'); }))
      continue;
    if (file.native().ends_with(".metadata.json"))
      throw Error("the folder ", folder,
                  " is an Iceberg table, which keeps files whose rows have been removed; export its present "
                  "rows as Parquet");
    const bool is_table =
        extensions.contains(detail::extension_of(detail::extension_of(file) == ".gz" ? file.stem() : file));
    (is_table ? tables : others).push_back(file);
  }
  if (tables.empty())
    throw Error("the folder ", folder, " has no table; their names end in ", detail::join(extensions));
  if (!others.empty())
    rank_zero_warn("files are left out, as their names are not those of tables: " + detail::join(others, 3));
  detail::expect_one_split(folder, tables);
  const auto partition = std::ranges::find_if(tables, [&](const fs::path& file) {
    return file.lexically_relative(folder).parent_path().native().find('=') != std::string::npos;
  });
  if (partition != tables.end()) {
    rank_zero_warn(concat("the name of ", partition->parent_path(),
                          " is not read as a column; save the table without partitions if you need it"));
  }
  return tables;
}

void warn_of_later_columns(const std::vector<std::shared_ptr<const detail::TableFile>>& files) {
  std::set<std::string> known = {""};
  for (const std::string& name : files.front()->names) known.insert(detail::lower_case(name));
  for (const auto& file : files) {
    for (const std::string& name : file->names) {
      if (!known.insert(detail::lower_case(name)).second) continue;
      rank_zero_warn(concat("the column ", detail::shown_cell(name), " of ", file->path, " is not in ",
                            files.front()->path, ", and so cannot be used"));
    }
  }
}

/// 3 and 3.0 are one class, as a column of whole numbers is often saved as floats. So are True and true.
std::string class_in(std::string_view text) {
  if (const std::optional<bool> truth = detail::truth_in(text)) return *truth ? "true" : "false";
  const std::size_t point = text.find('.');
  const bool is_whole = point != 0 && point != std::string_view::npos &&
                        text.find_first_not_of('0', point + 1) == std::string_view::npos &&
                        detail::number_in(text);
  return detail::name_in(is_whole ? text.substr(0, point) : text);
}

void sort_classes(std::vector<std::string>& names) {
  std::ranges::sort(names);
  const auto number = [](const std::string& name) { return detail::number_in(name).value_or(NAN); };
  if (std::ranges::none_of(names, [&](const std::string& name) { return std::isnan(number(name)); })) {
    std::ranges::stable_sort(names, {}, number);
  }
}

void warn_of_odd_classes(const std::string& column, const std::vector<std::string>& names) {
  std::map<std::string, std::string> by_lower_case;
  std::vector<std::string> twins;
  for (const std::string& name : names) {
    const auto [first, is_new] = by_lower_case.emplace(detail::lower_case(name), name);
    if (!is_new)
      twins.push_back(concat(detail::shown_cell(first->second), " and ", detail::shown_cell(name)));
    if (!detail::spells_missing(name)) continue;
    rank_zero_warn(concat("in the column ", detail::shown_cell(column), ", ", detail::shown_cell(name),
                          " is read as a class; if it means none, list it in missing_values"));
  }
  if (twins.empty()) return;
  rank_zero_warn(concat("in the column ", detail::shown_cell(column),
                        ", classes differ in letter case alone: ", detail::join(twins, 3)));
}

Classes distinct_values(const std::vector<std::shared_ptr<const detail::TableFile>>& files,
                        const std::string& column, bool allow_missing) {
  std::map<std::string, std::int64_t> numbers;
  const auto number_of = [&](std::string_view text) {
    return numbers.try_emplace(class_in(text), std::ssize(numbers)).first->second;
  };
  std::vector<at::Tensor> parts;
  parts.reserve(files.size());
  for (const auto& file : files)
    parts.push_back(detail::Column(*file, column).classes(number_of, "", allow_missing));

  // So far, the classes are numbered in the order in which they came.
  std::vector<std::string> names;
  names.reserve(numbers.size());
  for (const auto& entry : numbers) names.push_back(entry.first);
  sort_classes(names);
  std::vector<std::int64_t> sorted_place(names.size());
  for (std::int64_t place = 0; const std::string& name : names) sorted_place[numbers.at(name)] = place++;
  return {torch::tensor(sorted_place, at::kLong).index_select(0, torch::cat(parts)), names};
}

}  // namespace

std::int64_t Table::num_rows() const {
  std::int64_t rows = 0;
  for (const auto& file : files_) rows += file->num_rows();
  return rows;
}

const std::vector<std::string>& Table::column_names() const {
  return files_.front()->names;
}

std::vector<std::string> Table::data_columns() const {
  std::vector<std::string> columns = column_names();
  std::erase_if(columns, [&](const std::string& name) {
    return name.empty() || name.starts_with("__index_level_") || name.starts_with("Unnamed: ") ||
           std::ranges::count(files_.front()->index_names, name) > 0;
  });
  return columns;
}

const std::string& Table::spelling_of(const std::string& column) const {
  return detail::Column(*files_.front(), column).name();
}

bool Table::has_numbers(const std::string& column) const {
  return std::ranges::all_of(files_,
                             [&](const auto& file) { return detail::Column(*file, column).has_numbers(); });
}

std::vector<std::string> Table::text(const std::string& column) const {
  std::vector<std::string> all;
  for (const auto& file : files_)
    std::ranges::move(detail::Column(*file, column).text(), std::back_inserter(all));
  return all;
}

at::Tensor Table::numbers(const std::vector<std::string>& columns, const NumberOptions& options) const {
  if (columns.empty())
    throw Error("numbers: no column is named; the table has ", detail::join(column_names()));
  detail::OptionCheck("numbers").that(
      options.dtype == at::kFloat || options.dtype == at::kDouble || options.dtype == at::kLong, "dtype",
      options.dtype, "torch::kFloat, torch::kDouble or torch::kLong");
  std::vector<std::int64_t> widths;
  widths.reserve(columns.size());
  for (const std::string& column : columns) widths.push_back(detail::Column(*files_.front(), column).width());
  at::Tensor all = torch::empty({num_rows(), std::reduce(widths.begin(), widths.end())}, options.dtype);
  for (std::int64_t first = 0; const auto& file : files_) {
    const std::vector<at::Tensor> parts = all.narrow(0, first, file->num_rows()).split_with_sizes(widths, 1);
    for (std::size_t i = 0; i < columns.size(); ++i)
      detail::Column(*file, columns[i]).write_numbers(parts[i], options);
    first += file->num_rows();
  }
  return all;
}

Classes Table::classes(const std::string& column, const std::vector<std::string>& known) const {
  if (known.empty()) {
    Classes found = distinct_values(files_, column, /*allow_missing=*/false);
    warn_of_odd_classes(column, found.names);
    return found;
  }
  std::map<std::string, std::int64_t> numbers;
  for (const std::string& name : known) {
    if (numbers.emplace(class_in(name), std::ssize(numbers)).second) continue;
    throw Error("classes: the known names have ", detail::shown_cell(name), " twice; list each once");
  }
  const auto number_of = [&](std::string_view text) -> std::int64_t {
    const auto found = numbers.find(class_in(text));
    return found != numbers.end() ? found->second : -1;
  };
  const std::string unknown =
      concat(" is none of the known classes (", detail::join(known), "); mend it, or add it to them");
  std::vector<at::Tensor> parts;
  parts.reserve(files_.size());
  for (const auto& file : files_) parts.push_back(detail::Column(*file, column).classes(number_of, unknown));
  return {torch::cat(parts), known};
}

Classes Table::categories(const std::string& column) const {
  return distinct_values(files_, column, /*allow_missing=*/true);
}

Table read_table(const fs::path& path, const TableOptions& options) {
  const detail::OptionCheck check("read_table");
  check.that(options.decimal_point.empty() || options.decimal_point == "." || options.decimal_point == ",",
             "decimal_point", detail::shown_cell(options.decimal_point), R"("." or ",")");
  check.that(options.delimiter.size() <= 1 && options.delimiter.find_first_of("\"\r\n") == std::string::npos,
             "delimiter", detail::shown_cell(options.delimiter),
             "one ASCII character, and no quote or line break");
  check.at_least(0, "skip_footer", options.skip_footer);
  check.at_least(0, "skip_rows", options.skip_rows);
  std::vector<std::shared_ptr<const detail::TableFile>> files;
  for (const fs::path& file : fs::is_directory(path) ? tables_under(path) : std::vector{path}) {
    auto read = std::make_shared<const detail::TableFile>(
        detail::reading(file, [&] { return detail::read_table_file(file, options); }));
    if (read->num_rows() > 0) files.push_back(std::move(read));
  }
  if (files.empty()) throw Error("cannot read ", path, ": it has no rows of data");
  warn_of_later_columns(files);
  return Table(std::move(files));
}

}  // namespace fulmen
