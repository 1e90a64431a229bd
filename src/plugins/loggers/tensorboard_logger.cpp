#include <algorithm>
#include <bit>
#include <cstring>

#include <torch/types.h>

#include <fulmen/loggers/tensorboard_logger.h>

#include "base/core/binary.h"
#include "base/core/files.h"
#include "base/core/text.h"
#include "plugins/loggers/log_file.h"
#include "plugins/loggers/worker.h"

// LibTorch exports miniz, and leaves out its header.
extern "C" void* tdefl_write_image_to_png_file_in_memory(const void* pixels, int width, int height,
                                                         int channels, std::size_t* size);
extern "C" void mz_free(void* memory);

// The field numbers are those of TensorBoard's event.proto, summary.proto, tensor.proto and the hparams
// plugin's plugin_data.proto. Using the protobuf library would tie a program to the version inside its
// LibTorch.
namespace fulmen {
namespace {

namespace fs = std::filesystem;
using detail::append_number;

std::string varint(std::uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7U) bytes += static_cast<char>(number | 0x80U);
  return bytes + static_cast<char>(number);
}

std::string field(unsigned number, std::int64_t value) {
  return varint(number << 3U) + varint(static_cast<std::uint64_t>(value));
}

template <std::floating_point Real>
std::string real_field(unsigned number, Real value) {
  std::string bytes = varint((number << 3U) | (sizeof value == 8 ? 1U : 5U));
  append_number(bytes, value);
  return bytes;
}

std::string field(unsigned number, const std::string& bytes) {
  return varint((number << 3U) | 2U) + varint(bytes.size()) + bytes;
}

std::string packed(unsigned number, const at::Tensor& doubles) {
  return field(number, std::string(detail::bytes_of(doubles)));
}

std::string text_field(unsigned number, const std::string& text) {
  return field(number, detail::is_utf8(text) ? text : detail::printable(text));
}

/// One value of a summary.
std::string tagged(const std::string& tag, const std::string& contents) {
  return field(1, text_field(1, tag) + contents);
}

std::string plugin(const std::string& name, const std::string& contents) {
  return field(9, field(1, field(1, name) + field(2, contents)));
}

std::string encode_png(const at::Tensor& image) {
  const auto side = [&](int dim) { return static_cast<int>(image.size(dim)); };
  std::size_t size = 0;
  const std::unique_ptr<void, decltype(&mz_free)> png(
      tdefl_write_image_to_png_file_in_memory(image.const_data_ptr(), side(1), side(0), side(2), &size),
      mz_free);
  if (!png) throw std::bad_alloc();
  return {static_cast<const char*>(png.get()), size};
}

std::uint32_t masked_crc(std::string_view bytes) {
  return std::rotr(detail::crc32c(bytes), 15) + 0xa282ead8U;
}

/// This logger's files in a folder, oldest first.
std::vector<fs::path> event_files(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().filename().string().starts_with("events.out.tfevents.") &&
        entry.path().extension() == ".fulmen") {
      files.push_back(entry.path());
    }
  }
  std::ranges::sort(files);
  return files;
}

/// An event file, without a last record that was cut short: a reader would stop there.
std::string whole_records(const fs::path& file) {
  constexpr std::size_t frame = 16;  // The length, and two checksums.
  std::string bytes = detail::contents_of(file);
  std::size_t end = 0;
  for (std::uint64_t length = 0; bytes.size() - end >= frame; end += frame + length) {
    std::memcpy(&length, &bytes[end], sizeof length);
    if (length > bytes.size() - end - frame) break;
  }
  bytes.resize(end);
  return bytes;
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
}

}  // namespace

struct TensorBoardLogger::File {
  File(const fs::path& path, std::string_view contents) : log(path, contents) {}

  detail::LogFile log;
  detail::Worker worker;
};

TensorBoardLogger::TensorBoardLogger() {
  register_state("bytes", bytes_);
}

TensorBoardLogger::~TensorBoardLogger() = default;

void TensorBoardLogger::open(const LogTarget& target) {
  const std::vector<fs::path> present = event_files(target.log_dir);
  const bool keeps_present = !present.empty() && (target.mode == LogMode::append || !target.used_by_fit);
  const std::vector<fs::path> before =
      target.mode == LogMode::resume ? event_files(target.previous_dir) : std::vector<fs::path>();
  std::string kept = before.empty() ? "" : detail::contents_of(before.back());
  kept.resize(std::cmp_less_equal(bytes_, kept.size()) && bytes_ > 0 ? static_cast<std::size_t>(bytes_) : 0);
  continued_ = !kept.empty();
  if (keeps_present) kept += whole_records(present.back());

  // A fit takes a new name, as a TensorBoard that is running would read on from where it was.
  const bool in_place = keeps_present && target.mode == LogMode::append;
  const std::string name = detail::concat("events.out.tfevents.", std::fixed, seconds_now(), ".fulmen");
  file_ = std::make_unique<File>(in_place ? present.back() : target.log_dir / name, kept);
  bytes_ = std::ssize(kept);
  for (const fs::path& old : in_place ? std::vector<fs::path>() : present) {
    if (keeps_present ? old == present.back() : target.previous_dir == target.log_dir && continued_) {
      fs::remove(old);
    } else {
      detail::set_aside(old);
    }
  }
  if (kept.empty()) write_event(field(3, "brain.Event:2"), 0);
}

void TensorBoardLogger::write_event(const std::string& contents, std::int64_t step) {
  const std::string event = real_field(1, seconds_now()) + field(2, step) + contents;
  std::string record;
  append_number(record, std::uint64_t{event.size()});
  append_number(record, masked_crc(record));
  append_number(record += event, masked_crc(event));
  bytes_ += std::ssize(record);
  file_->worker.post([&log = file_->log, record = std::move(record)] { log.append(record); });
}

void TensorBoardLogger::log_hyperparams(const Value& hyperparameters) {
  std::string entries;
  for (const auto& [name, value] : detail::flatten(hyperparameters)) {
    std::string held = text_field(3, detail::plain_text(value));
    if (value.is<double>() || value.is<std::int64_t>()) held = real_field(2, value.as_double());
    if (value.is<bool>()) held = field(4, value.as_bool() ? 1 : 0);
    entries += field(1, text_field(1, name) + field(2, held));
  }
  if (entries.empty() || continued_) return;
  const std::string no_floats = field(8, field(1, 1) + field(2, field(2, field(1, 0))));
  write_event(
      field(5, tagged("_hparams_/session_start_info", no_floats + plugin("hparams", field(3, entries)))), 0);
}

void TensorBoardLogger::log_metrics(const Metrics& metrics, std::int64_t step) {
  std::string values;
  for (const auto& [name, value] : metrics) {
    if (name != "epoch") values += tagged(name, real_field(2, static_cast<float>(value)));
  }
  write_event(field(5, values), step);
}

void TensorBoardLogger::log_histogram(const std::string& name, const at::Tensor& values, std::int64_t step) {
  const at::Tensor all = values.to(at::kDouble).flatten();
  const at::Tensor finite = all.masked_select(all.isfinite());
  if (finite.numel() == 0) return;
  const auto [counts, edges] = at::histogram(finite, /*bins=*/30);
  const auto number = [](unsigned place, const at::Tensor& scalar) {
    return real_field(place, scalar.item<double>());
  };
  const std::string histogram = number(1, finite.min()) + number(2, finite.max()) + number(3, counts.sum()) +
                                number(4, finite.sum()) + number(5, finite.square().sum()) +
                                packed(6, edges.slice(0, 1)) + packed(7, counts);
  write_event(field(5, tagged(name, field(5, histogram))), step);
}

void TensorBoardLogger::log_image(const std::string& name, const at::Tensor& image, std::int64_t step) {
  const std::string described = field(1, image.size(0)) + field(2, image.size(1)) + field(3, image.size(2)) +
                                field(4, encode_png(image.contiguous()));
  write_event(field(5, tagged(name, field(4, described))), step);
}

void TensorBoardLogger::log_text(const std::string& name, const std::string& text, std::int64_t step) {
  std::string block = "    ";  // TensorBoard renders Markdown, in which an indented block stays as it is.
  for (const char c : text) block.append(1, c).append(c == '\n' ? "    " : "");
  constexpr std::int64_t string_type = 7;
  write_event(field(5, tagged(name, field(8, field(1, string_type) + field(2, "") + text_field(8, block)) +
                                        plugin("text", ""))),
              step);
}

void TensorBoardLogger::flush() {
  file_->worker.post([&log = file_->log] { log.check(); });
  file_->worker.drain();
}

void TensorBoardLogger::close(RunStatus /*status*/) {
  const std::unique_ptr<File> file = std::move(file_);
  file->worker.post([&log = file->log] { log.verify(); });
  file->worker.drain();
}

}  // namespace fulmen
