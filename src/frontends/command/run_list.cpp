#include "frontends/command/run_list.h"

#include <cstring>

#include <fulmen/core/messages.h>

#include "base/core/text.h"
#include "base/formats/json.h"
#include "frontends/config/config_file.h"
#include "frontends/sweep/sweep_plan.h"
#include "plugins/loggers/csv_text.h"
#include "train/runs/run_folder.h"
#include "train/runs/run_record.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

/// Enough for a root, a project, a sweep and a trial.
constexpr int deepest_run = 3;
constexpr std::uintmax_t largest_record = 16U << 20U;

void add_flat(const std::string& name, const Json& value, Json& flat) {
  if (!value.is_object()) {
    flat[name] = value;
    return;
  }
  for (const auto& [key, item] : value.items())
    add_flat(name.empty() ? key : concat(name, '.', key), item, flat);
}

/// Gives the scalars of a config, which are all text, the types that they look like.
void infer_types(Json& value) {
  if (value.is_structured()) std::ranges::for_each(value.begin(), value.end(), infer_types);
  if (!value.is_string()) return;
  const auto text = value.get<std::string>();
  if (text == "true" || text == "false") {
    value = text == "true";
  } else if (const auto whole = parse_number<std::int64_t>(text)) {
    value = *whole;
  } else if (const auto real = parse_number<double>(text); real && std::isfinite(*real)) {
    value = *real;
  }
}

Json settings_in(const fs::path& file) {
  Json flat = Json::object();
  if (!fs::exists(file)) return flat;
  try {
    Json settings = to_json(read_config(file));
    infer_types(settings);
    if (settings.is_object()) add_flat("", settings, flat);
  } catch (const Error& error) {
    rank_zero_warn(concat("cannot read ", file, ": ", error.what()));
  }
  return flat;
}

/// Null if the folder has none that can be used.
Json read_record(const fs::path& folder) try {
  const fs::path file = folder / record_name;
  if (!fs::exists(file)) return {};
  if (fs::file_size(file) > largest_record) throw Error("it is past the limit of 16 MiB");
  const std::string text = contents_of(file);
  const auto within_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*parsed*/) {
    if (depth > 100) throw Error("it is nested too deeply");
    return true;
  };
  Json record = Json::parse(text, within_depth);
  if (!record["status"].is_string() || !record["metrics"].is_object() ||
      !record["hyperparameters"].is_object()) {
    throw Error("it lacks status, metrics or hyperparameters");
  }
  Json flat = Json::object();
  add_flat("", record["hyperparameters"], flat);
  record["hyperparameters"] = std::move(flat);
  if (record["status"] == "running" && is_dead(folder, record.value("host", ""))) record["status"] = "dead";
  if (record["status"] == "finished" && record["message"] == pause_reason) record["status"] = "pruned";
  return record;
} catch (const std::exception& error) {
  rank_zero_warn(concat("cannot read ", folder / record_name,
                        ", so the run's logs stand in for it: ", printable(error.what())));
  return {};
}

/// For a folder of release 0.1, or of an evaluation.
Json record_from_logs(const fs::path& folder) {
  Json record = {{"status", "unknown"},
                 {"hyperparameters", settings_in(folder / "hparams.yaml")},
                 {"metrics", Json::object()}};
  double last_step = -1;
  for (const auto& [name, curve] : read_curves(folder)) {
    record["metrics"][name] = curve.back().second;
    last_step = std::max(last_step, curve.back().first);
  }
  if (last_step >= 0 && last_step < 1e18) record["global_step"] = static_cast<std::int64_t>(last_step) + 1;
  return record;
}

ListedRun read_run(const fs::path& folder, const std::string& name) {
  const Json found = read_record(folder);
  Json record = {{"name", name}};
  record.update(found.is_null() ? record_from_logs(folder) : found);
  record["name"] = name;
  Json& hyperparameters = record["hyperparameters"];
  const Json swept = settings_in(folder / "trial.yaml");
  for (const auto& [setting, value] : swept.items()) {
    // What the program has saved of "model.width" is "width".
    const std::string bare = setting.substr(setting.find('.') + 1);
    if (hyperparameters.value(bare, Json()) != value) hyperparameters.emplace(setting, Json(value));
  }
  return {folder, std::move(record)};
}

void find_runs(const fs::path& folder, const std::string& name, int depth, std::vector<ListedRun>& runs) try {
  const auto has = [&](const char* file) { return fs::exists(folder / file); };
  const bool is_run = has(record_name) || has(index_name) || has("metrics.csv");
  if (is_run) {
    runs.push_back(read_run(folder, name.empty() ? normal_path(folder).filename().string() : name));
    if (depth > 0) return;
  }
  if (depth == deepest_run) return;
  std::vector<fs::path> entries = visible_entries(folder);
  std::ranges::sort(
      entries, [](const fs::path& a, const fs::path& b) { return strverscmp(a.c_str(), b.c_str()) < 0; });
  for (const fs::path& entry : entries) {
    std::error_code ignored;
    if (!fs::is_directory(entry, ignored) || (is_run && entry.filename() == "earlier")) continue;
    find_runs(entry, fs::path(name) / entry.filename(), depth + 1, runs);
  }
} catch (const std::exception& error) {
  if (depth == 0) throw;
  rank_zero_warn(concat(folder, " is left out: ", error.what()));
}

}  // namespace

std::vector<ListedRun> list_runs(const fs::path& root) {
  expect_local(root);
  if (!fs::is_directory(root))
    throw Error("the root ", root, " is not a folder; name the one that holds the runs");
  std::vector<ListedRun> runs;
  find_runs(root, "", 0, runs);
  return runs;
}

std::vector<std::string> differing_hyperparameters(const std::vector<ListedRun>& runs) {
  std::map<std::string, std::pair<const Json*, std::size_t>> first_value_and_count;
  for (const ListedRun& run : runs) {
    for (const auto& [name, value] : run.record.at("hyperparameters").items()) {
      auto& [first, count] = first_value_and_count.try_emplace(name, &value, 0).first->second;
      count += *first == value ? 1 : 0;
    }
  }
  // An evaluation has none, which says nothing about the others.
  const auto with_any = std::ranges::count_if(
      runs, [](const ListedRun& run) { return !run.record.at("hyperparameters").empty(); });
  std::vector<std::string> names;
  for (const auto& [name, seen] : first_value_and_count) {
    if (std::cmp_not_equal(seen.second, with_any)) names.push_back(name);
  }
  return names;
}

std::map<std::string, LoggedCurve> read_curves(const fs::path& folder) {
  const std::string text = contents_of(folder / "metrics.csv");
  CsvReader reader(text);
  if (!reader.readable()) {
    rank_zero_warn(concat(folder / "metrics.csv",
                          " has no columns epoch and step, separated by commas, so it is left out"));
  }
  std::map<std::string, LoggedCurve> by_cell;
  while (const std::optional<CsvRow> row = reader.next_row()) {
    const auto step_cell = std::ranges::find(*row, "step", &CsvRow::value_type::first);
    const std::optional<double> step =
        step_cell != row->end() ? parse_number<double>(step_cell->second) : std::nullopt;
    for (const auto& [cell, number] : *row) {
      if (!step || !std::isfinite(*step) || cell == "step" || cell == "epoch") continue;
      if (const auto value = parse_number<double>(number)) by_cell[cell].emplace_back(*step, *value);
    }
  }
  std::map<std::string, LoggedCurve> curves;
  for (auto& [cell, curve] : by_cell) curves[name_in_header(cell)] = std::move(curve);
  return curves;
}

}  // namespace fulmen::detail
