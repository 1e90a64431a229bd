#include "frontends/command/compare.h"

#include <iostream>
#include <set>

#include <CLI/CLI.hpp>

#include <fulmen/cli/binding.h>

#include "base/core/files.h"
#include "base/core/messages.h"
#include "base/core/table.h"
#include "base/core/text.h"
#include "base/formats/json.h"
#include "frontends/command/report.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::ordered_json;

/// A column of the table: its title, and where a record has its value.
using Column = std::pair<std::string, Json::json_pointer>;

const Json& value_in(const ListedRun& run, const Json::json_pointer& place) {
  static const Json none;
  return run.record.contains(place) ? run.record.at(place) : none;
}

std::vector<Column> columns_of(const std::vector<ListedRun>& runs) {
  const Json::json_pointer top;
  std::vector<Column> columns = {
      {"name", top / "name"}, {"status", top / "status"}, {"step", top / "global_step"}};
  const Column best = {"best", top / "best" / "score"};
  if (std::ranges::any_of(runs,
                          [&](const ListedRun& run) { return value_in(run, best.second).is_number(); })) {
    columns.push_back(best);
  }
  for (const std::string& name : differing_hyperparameters(runs))
    columns.emplace_back(name, top / "hyperparameters" / name);
  std::set<std::string> metrics;
  for (const ListedRun& run : runs) {
    for (const auto& metric : run.record.at("metrics").items()) metrics.insert(metric.key());
  }
  for (const std::string& name : metrics) columns.emplace_back(name, top / "metrics" / name);
  return columns;
}

/// Runs that lack the value, or have NaN, come last in both directions.
void sort_runs(std::vector<ListedRun>& runs, const std::string& key) {
  const std::vector<Column> columns = columns_of(runs);
  const bool descends = key.starts_with('-') && std::ranges::count(columns, key, &Column::first) == 0;
  const std::string name = key.substr(descends ? 1 : 0);
  const auto column = std::ranges::find(columns.rbegin(), columns.rend(), name, &Column::first);
  if (column == columns.rend()) {
    if (runs.empty() || runs.front().record.at("hyperparameters").contains(name)) return;
    std::vector<std::string> titles;
    std::ranges::transform(columns, std::back_inserter(titles), &Column::first);
    throw Error("no run has ", std::quoted(name), " to sort by; choose from ", printable(join(titles, 40)));
  }
  const auto lacking = std::ranges::stable_partition(runs, [&](const ListedRun& run) {
    const Json& value = value_in(run, column->second);
    return !value.is_null() && !(value.is_number_float() && std::isnan(value.get<double>()));
  });
  std::stable_sort(runs.begin(), lacking.begin(), [&](const ListedRun& a, const ListedRun& b) {
    return value_in(descends ? b : a, column->second) < value_in(descends ? a : b, column->second);
  });
}

std::string cell_text(const ListedRun& run, const Column& column) {
  if (!run.record.contains(column.second)) return "";
  const Json& value = run.record.at(column.second);
  if (value.is_null() && column.second.to_string().starts_with("/metrics/")) return "nan";
  if (value.is_null() && column.first == "best") return "";
  if (value.is_number_float()) return concat(value.get<double>());
  return value.is_string() ? value.get<std::string>() : dump_json(value);
}

std::string runs_table(const std::vector<ListedRun>& runs) {
  const std::vector<Column> columns = columns_of(runs);
  TableRows rows(runs.size() + 1);
  for (const Column& column : columns) {
    rows.front().push_back(column.first);
    for (std::size_t i = 0; i < runs.size(); ++i) rows[i + 1].push_back(cell_text(runs[i], column));
  }
  return table_text(rows);
}

/// It replaces only an earlier report.
void write_report(const std::filesystem::path& path, const std::string& page) {
  if (std::filesystem::is_regular_file(path) && !std::filesystem::is_empty(path)) {
    const std::string head = page.substr(0, page.find("<title>"));
    if (const InputFile earlier(path); earlier.size() < head.size() || earlier.read(0, head.size()) != head) {
      throw Error("the report would overwrite ", path, "; choose another --output");
    }
  }
  write_file(path, page);
}

}  // namespace

int compare_runs(int argc, const char* const* argv) {
  const bool reports = std::string_view(argv[0]) == "report";
  CLI::App app(reports ? "Draws the runs under ROOT in one HTML file." : "Lists the runs under ROOT.",
               concat("fulmen ", argv[0]));
  std::string root = "runs";
  std::string output = "report.html";
  std::string key;
  bool as_json = false;
  app.add_option("ROOT", root, "The folder that holds the runs")->capture_default_str();
  if (reports) {
    app.add_option("-o,--output", output, "The file to write")->capture_default_str();
  } else {
    app.add_option("--sort", key, "A column to sort by, ascending; --sort=-NAME descends");
    app.add_flag("--json", as_json, "Print all that is known of each run, as JSON");
  }
  try {
    app.parse(argc, argv);
    std::vector<ListedRun> runs = list_runs(parse_path(root));
    if (runs.empty() && reports) throw Error("there are no runs under ", std::quoted(root));
    if (runs.empty()) rank_zero_info(concat("there are no runs under ", std::quoted(root)));
    if (!key.empty()) sort_runs(runs, key);
    if (reports) {
      write_report(parse_path(output), report_page(runs, normal_path(parse_path(root)).filename()));
      rank_zero_info(concat("the report is in ", std::quoted(output)));
    } else if (as_json) {
      Json all = Json::array();
      for (ListedRun& run : runs) all.push_back(std::move(run.record));
      std::cout << dump_json(all, 2) << '\n';
    } else if (!runs.empty()) {
      std::cout << runs_table(runs);
    }
    expect_output_written();
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  } catch (const std::exception&) {
    report(MessageLevel::error, describe(std::current_exception()));
    return 1;
  }
}

}  // namespace fulmen::detail
