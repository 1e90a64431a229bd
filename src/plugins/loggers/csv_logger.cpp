#include <algorithm>

#include <fulmen/core/messages.h>
#include <fulmen/loggers/csv_logger.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "plugins/loggers/csv_text.h"
#include "plugins/loggers/log_file.h"
#include "plugins/loggers/worker.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;

constexpr const char* file_name = "metrics.csv";

/// The text of a file whose rows are to be kept. One that is no longer a table of metrics is set aside.
std::string rows_to_keep(const fs::path& path, bool ours) {
  std::string text = detail::contents_of(path);
  if (detail::CsvReader(text).readable()) return text;
  rank_zero_warn(
      detail::concat(path, " has no columns epoch and step, separated by commas, so its rows are left out",
                     ours ? detail::concat("; it is now ", detail::set_aside(path)) : ""));
  return {};
}

}  // namespace

/// Only the worker's tasks use it.
struct CSVLogger::File {
  using Clock = std::chrono::steady_clock;
  /// After these, rows with new names are gathered, so that rewriting takes a tenth of the time at most.
  static constexpr int immediate_rewrites = 8;

  File(const fs::path& path, std::string_view contents, detail::CsvColumns known)
      : log(path, contents), columns(std::move(known)), writer(columns) {}

  void add(detail::CsvRow row) {
    if (waiting.empty() && writer.has_columns_for(row)) {
      std::string line;
      writer.write(row, line);
      log.append(line);
      return;
    }
    waiting.push_back(std::move(row));
    if (rewrites < immediate_rewrites || Clock::now() >= next_rewrite) write_waiting();
  }

  /// Writes the whole file again, with the columns that the waiting rows need.
  void write_waiting() {
    if (waiting.empty()) return;
    const auto start = Clock::now();
    for (const detail::CsvRow& row : waiting) {
      for (const auto& cell : row) columns.insert(cell.first);
    }
    detail::CsvWriter wider(columns);
    const std::string old = log.contents();
    detail::CsvReader reader(old);
    std::string text = wider.header();
    wider.copy(reader, text);
    for (const detail::CsvRow& row : waiting) wider.write(row, text);
    waiting.clear();
    writer = std::move(wider);
    log.replace(text);
    ++rewrites;
    next_rewrite = Clock::now() + (10 * (Clock::now() - start));
  }

  detail::LogFile log;
  detail::CsvColumns columns;
  detail::CsvWriter writer;
  std::vector<detail::CsvRow> waiting;
  int rewrites = 0;
  Clock::time_point next_rewrite;
  detail::Worker worker;  // Last, so that its tasks end before the rest goes.
};

CSVLogger::CSVLogger() {
  register_state("columns", columns_);
  register_state("rows", rows_);
}

CSVLogger::~CSVLogger() = default;

void CSVLogger::open(const LogTarget& target) {
  const fs::path path = target.log_dir / file_name;
  const bool keeps_present = target.mode == LogMode::append || !target.used_by_fit;
  const bool same_folder = target.previous_dir == target.log_dir;
  if (!keeps_present && !same_folder) {
    detail::set_aside(path);
    detail::set_aside(target.log_dir / "hparams.yaml");
  }
  const bool continued = target.mode == LogMode::resume && !target.previous_dir.empty();
  const std::int64_t expected = continued ? rows_ : 0;
  const std::string before = continued ? rows_to_keep(target.previous_dir / file_name, same_folder) : "";
  const std::string present = keeps_present ? rows_to_keep(path, /*ours=*/true) : "";

  detail::CsvReader rows_before(before);
  detail::CsvReader rows_present(present);
  if (!continued) columns_.clear();
  columns_.merge(rows_present.columns());
  const detail::CsvWriter writer(columns_);
  std::string text = writer.header();
  rows_ = writer.copy(rows_before, text, expected);
  if (rows_ < expected) {
    rank_zero_warn(
        detail::concat(path, " lacks ", expected - rows_, " of the rows from before the checkpoint"));
  }
  rows_ += writer.copy(rows_present, text);
  if (rows_present.truncated()) {
    rank_zero_warn(detail::concat("the last row of ", path, " was cut short, and is left out"));
  }
  file_ = std::make_unique<File>(path, text, columns_);
}

void CSVLogger::log_hyperparams(const Value& hyperparameters) {
  file_->worker.post([path = file_->log.path().parent_path() / "hparams.yaml",
                      text = detail::yaml_text(hyperparameters)] { detail::write_file(path, text); });
}

void CSVLogger::log_metrics(const Metrics& metrics, std::int64_t step) {
  detail::CsvRow row = {{"step", std::to_string(step)}};
  for (const auto& [name, value] : metrics) {
    std::string text = detail::number_text(value);
    if (name == "epoch" && text.ends_with(".0")) text.resize(text.size() - 2);
    row.emplace_back(name == "epoch" ? name : *columns_.insert(detail::header_cell(name)).first,
                     std::move(text));
  }
  file_->worker.post([&file = *file_, row = std::move(row)]() mutable { file.add(std::move(row)); });
  ++rows_;
}

void CSVLogger::flush() {
  file_->worker.post([&file = *file_] {
    file.write_waiting();
    file.log.check();
  });
  file_->worker.drain();
}

void CSVLogger::close(RunStatus /*status*/) {
  const std::unique_ptr<File> closing = std::move(file_);
  closing->worker.post([&file = *closing] {
    file.write_waiting();
    file.log.verify();
  });
  closing->worker.drain();
}

}  // namespace fulmen
