#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include <nlohmann/json.hpp>

// Reads the runs under a root, for `fulmen runs` and `fulmen report`.
namespace fulmen::detail {

struct ListedRun {
  std::filesystem::path folder;
  /// Its run.json, with `name`, and with dotted names in `hyperparameters`. It always has those two, `status`
  /// and `metrics`.
  nlohmann::ordered_json record;
};

/// By name, with numbers in their order. Throws if `root` is not a folder.
std::vector<ListedRun> list_runs(const std::filesystem::path& root);

/// The names under "hyperparameters" whose values are not the same in all runs.
std::vector<std::string> differing_hyperparameters(const std::vector<ListedRun>& runs);

/// Pairs of a step and a value.
using LoggedCurve = std::vector<std::pair<double, double>>;
/// What metrics.csv has, by name.
std::map<std::string, LoggedCurve> read_curves(const std::filesystem::path& folder);

}  // namespace fulmen::detail
