#include <algorithm>
#include <map>

#include <fulmen/core/messages.h>
#include <fulmen/loggers/csv_logger.h>

#include "core/files.h"
#include "core/text.h"
#include "loggers/worker.h"

namespace fulmen {
namespace {

namespace fs = std::filesystem;
using Columns = std::set<std::string>;
using Cells = std::vector<std::string>;

constexpr const char* file_name = "metrics.csv";

std::string header_cell(std::string name) {
  if (name.find_first_of("=+-@'\t\r") == 0) name.insert(0, "'");
  return name.find_first_of(",\"\r\n") == std::string::npos ? name
                                                            : detail::concat(std::quoted(name, '"', '"'));
}

/// Takes the next line's cells from `text`, quotes and all. A last line that a kill has torn gives none.
Cells take_line(std::string_view& text) {
  Cells cells(1);
  for (bool quoted = false; !text.empty();) {
    const char c = text.front();
    text.remove_prefix(1);
    quoted = quoted != (c == '"');
    if (!quoted && c == '\n') return cells;
    if (!quoted && c == ',') {
      cells.emplace_back();
    } else if (quoted || c != '\r') {
      cells.back() += c;
    }
  }
  return {};
}

/// Takes the header from `text`, which a spreadsheet may have saved since it was written.
Cells take_header(std::string_view& text) {
  if (text.starts_with("\xef\xbb\xbf")) text.remove_prefix(3);
  return take_line(text);
}

/// Writes the first `most` rows of `text` to `path`, under these columns. Returns how many there were.
std::int64_t rewrite(std::string_view text, const Columns& columns, std::int64_t most, const fs::path& path) {
  const Cells header = take_header(text);
  Cells wanted = {"epoch", "step"};
  wanted.insert(wanted.end(), columns.begin(), columns.end());
  std::map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < header.size(); ++i) places[header[i]] = i;

  std::string out;
  for (const std::string& column : wanted) out += column + (&column == &wanted.back() ? '\n' : ',');
  std::int64_t rows = 0;
  while (rows < most && !text.empty()) {
    const Cells cells = take_line(text);
    if (cells.size() < 2) continue;
    for (const std::string& column : wanted) {
      const auto place = places.find(column);
      if (place != places.end() && place->second < cells.size()) out += cells[place->second];
      out += &column == &wanted.back() ? '\n' : ',';
    }
    ++rows;
  }
  detail::write_file(path, out);
  return rows;
}

}  // namespace

struct CSVLogger::File : detail::GrowingFile {
  using GrowingFile::GrowingFile;
};

CSVLogger::CSVLogger() {
  register_state("columns", columns_);
  register_state("rows", rows_);
}

CSVLogger::~CSVLogger() = default;

void CSVLogger::open(const LogTarget& target) {
  const fs::path path = target.log_dir / file_name;
  if (target.mode == LogMode::append) {
    const std::string text = detail::contents_of(path);
    std::string_view rest = text;
    const Cells header = take_header(rest);
    columns_ = {header.begin(), header.end()};
    columns_.erase("epoch");
    columns_.erase("step");
    rows_ = rewrite(text, columns_, INT64_MAX, path);
  } else {
    if (target.previous_dir != target.log_dir) {
      detail::set_aside(path);
      detail::set_aside(target.log_dir / "hparams.yaml");
    }
    const bool continued = target.mode == LogMode::resume && !target.previous_dir.empty();
    if (!continued) columns_.clear();
    const std::int64_t expected = continued ? rows_ : 0;
    const std::string text = continued ? detail::contents_of(target.previous_dir / file_name) : "";
    // A checkpoint that knows of no rows may be from a fit without this logger.
    if (expected == 0 && std::ranges::count(text, '\n') > 1) detail::set_aside(path);
    rows_ = rewrite(text, columns_, expected, path);
    if (rows_ < expected) {
      rank_zero_warn(
          detail::concat(path, " lacks ", expected - rows_, " of the rows from before the checkpoint"));
    }
  }
  file_ = std::make_unique<File>(path);
}

void CSVLogger::log_hyperparams(const Value& hyperparameters) {
  file_->worker.post([path = file_->path.parent_path() / "hparams.yaml",
                      text = detail::yaml_text(hyperparameters)] { detail::write_file(path, text); });
}

void CSVLogger::log_metrics(const Metrics& metrics, std::int64_t step) {
  std::map<std::string, double> cells;
  const std::size_t known = columns_.size();
  for (const auto& [name, value] : metrics) {
    if (name != "epoch") cells[*columns_.insert(header_cell(name)).first] = value;
  }
  if (columns_.size() > known) {
    file_->worker.post([&file = *file_, columns = columns_] {
      file.stream.close();
      rewrite(detail::contents_of(file.path), columns, INT64_MAX, file.path);
    });
  }
  std::string line = (metrics.contains("epoch") ? detail::number_text(metrics.at("epoch")) : "");
  if (line.ends_with(".0")) line.resize(line.size() - 2);
  line += ',' + std::to_string(step);
  for (const std::string& column : columns_) {
    const auto cell = cells.find(column);
    line += cell == cells.end() ? "," : ',' + detail::number_text(cell->second);
  }
  file_->append(line + '\n');
  ++rows_;
}

void CSVLogger::flush() {
  file_->worker.drain();
}

void CSVLogger::close(RunStatus /*status*/) {
  std::exchange(file_, nullptr)->worker.drain();
}

}  // namespace fulmen
