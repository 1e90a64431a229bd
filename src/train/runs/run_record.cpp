#include "train/runs/run_record.h"

#include <array>
#include <cmath>
#include <ctime>
#include <iomanip>

#include <torch/version.h>

#include <fulmen/core/version.h>

#include "base/core/checkpoint.h"
#include "base/core/environment.h"
#include "base/core/messages.h"
#include "base/formats/json.h"
#include "train/runs/run_folder.h"

namespace fulmen::detail {
namespace {

using namespace std::chrono_literals;
using Record = nlohmann::ordered_json;

constexpr auto between_writes = 2s;
/// Another machine's lock may not show here, so its run counts as alive until it has been silent this long.
constexpr auto longest_silence = 10min;

constexpr std::array stop_reason_names = {"max_epochs", "max_steps", "max_time",   "should_stop",
                                          "no_batches", "skipped",   "interrupted"};

std::string time_now() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  return concat(std::put_time(gmtime_r(&now, &parts), "%FT%TZ"));
}

/// Null if there is none that can be read.
Record record_in(const std::filesystem::path& folder) {
  Record record = Record::parse(contents_of(folder / record_name), nullptr, /*allow_exceptions=*/false);
  return record.is_object() ? record : Record();
}

void write_record(const std::filesystem::path& folder, Record record) {
  record["updated"] = time_now();
  write_file(folder / record_name, dump_json(record, 2) + '\n');
}

void warn_of_record(const Error& error) {
  rank_zero_warn(concat(error.what(), "; lists of runs will show this one as it was before"));
}

}  // namespace

void RunRecord::begin(std::optional<std::filesystem::path> folder, bool resumes, const Placement& place) {
  folder_ = std::move(folder);
  place_ = place;
  const Record started = folder_ && resumes ? record_in(*folder_)["started"] : Record();
  started_ = started.is_string() ? started.get<std::string>() : time_now();
}

void RunRecord::write(const RunNews& news) {
  if (!folder_) return;
  Value best;
  if (news.best) {
    best = Value::Dict{{"path", news.best->path.lexically_proximate(*folder_).string()},
                       {"score", news.best->score},
                       {"epoch", news.best->epoch},
                       {"step", news.best->step}};
  }
  const Value record = Value::Dict{
      {"status", news.status},
      {"stop_reason",
       news.stop_reason ? Value(stop_reason_names.at(static_cast<std::size_t>(*news.stop_reason))) : Value()},
      {"message", news.message},
      {"hyperparameters", news.hyperparameters},
      {"metrics", to_value(news.metrics)},
      {"best", best},
      {"epoch", news.epoch},
      {"global_step", news.global_step},
      {"started", started_},
      {"updated", ""},
      {"training_seconds", std::round(news.seconds * 1000) / 1000},
      {"ranks", place_.world_size},
      {"nodes", place_.num_nodes},
      {"host", host_name()},
      {"versions",
       Value::Dict{
           {"fulmen", std::string(version())}, {"torch", TORCH_VERSION}, {"checkpoint", format_version}}}};
  const auto start = std::chrono::steady_clock::now();
  try {
    write_record(*folder_, to_json(record));
  } catch (const Error& error) {
    if (!std::exchange(has_warned_, true)) warn_of_record(error);
  }
  // On a slow disk too, it takes a hundredth of the time at most.
  const auto end = std::chrono::steady_clock::now();
  due_ = end + std::clamp<std::chrono::nanoseconds>(100 * (end - start), between_writes, longest_silence / 4);
}

void RunRecord::add_metrics(const std::filesystem::path& folder, const Metrics& metrics) {
  try {
    Record record = record_in(folder);
    if (!record["metrics"].is_object()) return;
    record["metrics"].update(to_json(to_value(metrics)));
    write_record(folder, record);
  } catch (const Error& error) {
    warn_of_record(error);
  }
}

bool is_dead(const std::filesystem::path& folder, const std::string& host) {
  if (RunFolder::is_locked(folder)) return false;
  std::error_code ignored;
  const auto written = std::filesystem::last_write_time(folder / record_name, ignored);
  return host == host_name() || decltype(written)::clock::now() - written > longest_silence;
}

}  // namespace fulmen::detail
