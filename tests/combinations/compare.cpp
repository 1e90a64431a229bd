#include "combinations/compare.h"

#include <cmath>
#include <fstream>
#include <set>

#include <nlohmann/json.hpp>

#include <fulmen/checkpoint/weights.h>

namespace fulmen::testing {
namespace {

Value contents_of(const fs::path& file) {
  if (file.extension() == ".ckpt") {
    const Value saved = read_checkpoint(file);
    return Value::Dict{{"step", saved.at("global_step")}, {"state_dict", saved.at("state_dict")}};
  }
  if (file.filename() == "run.json") {
    const auto record = nlohmann::json::parse(std::ifstream(file));
    return Value::List{record.at("status").dump(), record.at("metrics").dump(), record.at("best").dump()};
  }
  if (file.filename() != "metrics.csv") return {};
  Value::List lines;
  std::ifstream text(file);
  for (std::string line; std::getline(text, line);) lines.emplace_back(line);
  return lines;
}

template <class... Parts>
std::string line_about(const std::string& where, const Parts&... parts) {
  std::ostringstream line;
  ((line << "  " << where << ": ") << ... << parts) << '\n';
  return line.str();
}

std::string dict_differences(const Value& got, const Value& wanted, double tolerance,
                             const std::string& where) {
  std::set<std::string> keys;
  for (const Value* side : {&got, &wanted}) {
    for (const auto& entry : side->as_dict()) keys.insert(entry.first.as_string());
  }
  std::string lines;
  for (const std::string& key : keys) {
    const std::string place = (fs::path(where) / key).string();
    if (got.find(key) == nullptr || wanted.find(key) == nullptr) {
      lines += line_about(place, got.find(key) == nullptr ? "is missing" : "should not be there");
    } else {
      lines += differences(got.at(key), wanted.at(key), tolerance, place);
    }
  }
  return lines;
}

/// Only the first item that differs, as the later ones follow from it.
std::string list_differences(const Value::List& got, const Value::List& wanted, double tolerance,
                             const std::string& where) {
  for (std::size_t i = 0; i < std::min(got.size(), wanted.size()); ++i) {
    std::string lines = differences(got[i], wanted[i], tolerance, where + '/' + std::to_string(i));
    if (!lines.empty()) return lines;
  }
  return got.size() == wanted.size() ? "" : line_about(where, got.size(), " items, not ", wanted.size());
}

}  // namespace

Value files_under(const fs::path& folder) {
  Value files = Value::Dict();
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    // Each leg has an event file of its own, and SIGTERM adds a checkpoint.
    if (entry.is_directory() || name.starts_with("events.out.") || name == "interrupted.ckpt") continue;
    if (name.starts_with('.') && entry.path().native().find("/remote/") != std::string::npos) continue;
    files[entry.path().lexically_relative(folder).string()] = contents_of(entry.path());
  }
  return files;
}

std::string differences(const Value& got, const Value& wanted, double tolerance, const std::string& where) {
  if (got == wanted) return {};
  if (got.is<Value::Dict>() && wanted.is<Value::Dict>()) {
    return dict_differences(got, wanted, tolerance, where);
  }
  if (got.is<Value::List>() && wanted.is<Value::List>()) {
    return list_differences(got.as_list(), wanted.as_list(), tolerance, where);
  }
  double gap = 0;
  if (got.is<double>() && wanted.is<double>()) {
    gap = std::abs(got.as_double() - wanted.as_double());
  } else if (got.is<at::Tensor>() && wanted.is<at::Tensor>() &&
             got.as_tensor().sizes() == wanted.as_tensor().sizes()) {
    gap = (got.as_tensor().to(torch::kComplexDouble) - wanted.as_tensor()).abs().max().item<double>();
  } else {
    return line_about(where, got, ", not ", wanted);
  }
  return gap < tolerance ? "" : line_about(where, "off by ", gap);
}

}  // namespace fulmen::testing
