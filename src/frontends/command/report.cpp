#include "frontends/command/report.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>

#include "base/core/files.h"
#include "base/formats/json.h"

namespace fulmen::detail {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::string_view page =
#include "report_page.inc"
    ;

/// A page that has more for each metric is slow to draw.
constexpr std::size_t points_of_all_runs = 100'000;

double to_six_digits(double value) {
  std::array<char, 32> text{};
  const char* end = std::to_chars(text.begin(), text.end(), value, std::chars_format::general, 6).ptr;
  std::from_chars(text.data(), end, value);
  return value;
}

/// Steps and values in turn. A long curve keeps its ends, and of each stretch the lowest point, the highest
/// and one that is not finite, so that no spike is lost.
Json thinned(const LoggedCurve& curve, std::size_t points) {
  const std::size_t stretch = curve.size() <= points ? 1 : (2 * curve.size() / points) + 1;
  std::set<std::size_t> kept = {0, curve.size() - 1};
  for (std::size_t first = 0; first < curve.size(); first += stretch) {
    std::size_t lowest = first;
    std::size_t highest = first;
    std::size_t broken = first;
    for (std::size_t i = first; i < std::min(first + stretch, curve.size()); ++i) {
      const double value = curve[i].second;
      if (!std::isfinite(value)) {
        broken = i;
        continue;
      }
      if (!std::isfinite(curve[lowest].second) || value < curve[lowest].second) lowest = i;
      if (!std::isfinite(curve[highest].second) || value > curve[highest].second) highest = i;
    }
    kept.insert({lowest, highest, std::isfinite(curve[broken].second) ? lowest : broken});
  }
  Json numbers = Json::array();
  for (const std::size_t i : kept) {
    numbers.push_back(curve[i].first);
    numbers.push_back(to_six_digits(curve[i].second));
  }
  return numbers;
}

/// By the name of their metric. One of more classes than fit a page is left out.
Json confusion_matrices(const std::filesystem::path& folder) {
  constexpr std::size_t most_classes = 50;
  Json matrices = Json::object();
  for (const std::string name : {"val_confusion_matrix", "test_confusion_matrix"}) {
    const Json matrix =
        Json::parse(contents_of(folder / (name + ".json")), nullptr, /*allow_exceptions=*/false);
    if (!matrix.contains("classes") || !matrix.contains("counts")) continue;
    const Json& counts = matrix["counts"];
    const bool is_square = matrix["classes"].is_array() && counts.is_array() &&
                           std::ranges::all_of(counts, [&](const Json& row) {
                             return row.is_array() && row.size() == counts.size();
                           });
    if (is_square && counts.size() <= most_classes) matrices[name] = matrix;
  }
  return matrices;
}

}  // namespace

std::string report_page(const std::vector<ListedRun>& runs, const std::string& title) {
  const std::size_t points = std::clamp<std::size_t>(points_of_all_runs / runs.size(), 100, 2000);
  Json data = {{"title", title}, {"differing", differing_hyperparameters(runs)}, {"runs", Json::array()}};
  for (const ListedRun& run : runs) {
    Json curves = Json::object();
    for (const auto& [name, curve] : read_curves(run.folder)) curves[name] = thinned(curve, points);
    Json& shown = data["runs"].emplace_back(run.record);
    shown["curves"] = std::move(curves);
    shown["matrices"] = confusion_matrices(run.folder);
  }
  // Within a script element, only "<" can start markup.
  std::string text;
  for (const char c : dump_json(data)) c == '<' ? text += "\\u003c" : text += c;
  constexpr std::string_view mark = "RUNS_GO_HERE";
  return std::string(page).replace(page.find(mark), mark.size(), text);
}

}  // namespace fulmen::detail
