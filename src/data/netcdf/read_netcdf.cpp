#include <algorithm>
#include <deque>
#include <unistd.h>

#include <torch/types.h>

#include <fulmen/core/messages.h>
#include <fulmen/netcdf/netcdf.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "data/netcdf/layout.h"

namespace fulmen {
namespace detail {
namespace {

namespace fs = std::filesystem;

/// Files that follow each other in time. A few of them are open.
class NetcdfSeries {
 public:
  NetcdfSeries(const std::vector<fs::path>& files, const std::vector<std::string>& variables,
               const NetcdfOptions& options)
      : type_(options.dtype) {
    const auto lock = lock_netcdf();
    for (const fs::path& path : files) {
      reading(path, [&] {
        NetcdfLayout layout(NetcdfFile(path), variables, options);
        if (layout.steps == 0) return;
        if (!parts_.empty()) {
          layout.expect_like(parts_.front().layout);
          layout.times.convert_to(parts_.front().layout.times);
          layout.coordinates.clear();
        }
        parts_.push_back({normal_path(path), std::move(layout)});
      });
    }
    if (parts_.empty()) throw Error("read_netcdf: there is no time step in ", join(files));
    put_in_order();
  }

  /// All of a `Series` but its `read`.
  Series outline() const {
    Series series{.breaks = line_.breaks, .length = length()};
    const NetcdfLayout& layout = parts_.front().layout;
    for (const NetcdfLayout::Field& field : layout.fields) {
      series.channels.insert(series.channels.end(), static_cast<std::size_t>(field.channels), field.name);
      series.descriptions[field.name] = field.description;
    }
    if (const std::optional<double> unit = layout.times.seconds(); unit && line_.interval)
      series.interval = *unit * *line_.interval;
    return series;
  }

  at::Tensor read(std::int64_t first, std::int64_t count) {
    if (first < 0 || count < 1 || count > length() - first)
      throw Error("the series has ", length(), " steps, so it cannot give ", count, " from step ", first,
                  " on");
    const auto lock = lock_netcdf();
    std::vector<at::Tensor> pieces;
    for (auto part = std::prev(std::ranges::upper_bound(parts_, first, {}, &Part::first_step)); count > 0;
         ++part) {
      const std::int64_t own = std::min(count, part->first_step + part->steps() - first);
      pieces.push_back(read_from(*part, first - part->first_step + part->repeated, own));
      first += own;
      count -= own;
    }
    return pieces.size() == 1 ? pieces.front() : torch::cat(pieces);
  }

 private:
  static constexpr std::size_t most_open = 16;

  struct Part {
    fs::path path;
    NetcdfLayout layout;
    std::int64_t first_step = 0;
    /// Its first steps that the part before it has too.
    std::int64_t repeated = 0;

    std::int64_t steps() const { return layout.steps - repeated; }
    const std::vector<double>& times() const { return layout.times.values; }
  };

  std::int64_t length() const { return parts_.back().first_step + parts_.back().steps(); }

  at::Tensor read_from(const Part& part, std::int64_t first, std::int64_t count) {
    return reading(part.path, [&] { return part.layout.read(opened(part.path), first, count, type_); });
  }

  /// A restart repeats the last steps of its run, and an ensemble's member has other values at the same
  /// times. The last time that both parts have tells which it is.
  std::int64_t steps_repeated_by(const Part& part, const Part& before) {
    constexpr double margin = 1e-6;
    const auto steps_until = [](const Part& own, double time) {
      return std::ranges::upper_bound(own.times(), time + margin) - own.times().begin();
    };
    const std::int64_t shared = steps_until(part, before.times().back());
    if (shared == 0) return 0;
    const double last = part.times()[shared - 1];
    const std::int64_t theirs = steps_until(before, last) - 1;
    if (theirs < 0 || last - before.times()[theirs] > margin) return 0;
    const auto values = [&](const Part& own, std::int64_t step) {
      const at::Tensor all = read_from(own, step, 1).nan_to_num();
      return all.view({all.size(1), -1});
    };
    const at::Tensor first = values(before, theirs);
    // Each file may be packed in its own way. Members start together, and may stay as close as that.
    const double tolerance = part.times().front() > before.times().front() + margin ? 1e-3 : 0;
    const at::Tensor differs =
        (values(part, shared - 1) - first).abs() > tolerance * first.abs().amax(1, /*keepdim=*/true);
    return differs.any().item<bool>() ? 0 : shared;
  }

  /// Where a file has no times, nothing says that it goes on from another.
  void put_in_order() {
    const bool has_times =
        std::ranges::none_of(parts_, [](const Part& part) { return part.times().empty(); });
    if (has_times) {
      std::ranges::stable_sort(parts_, {}, [](const Part& part) { return part.times().front(); });
      std::vector<TimeAxis> axes;
      for (Part& part : std::exchange(parts_, {})) {
        if (!parts_.empty()) part.repeated = steps_repeated_by(part, parts_.back());
        if (part.steps() == 0) continue;
        axes.push_back({{}, {}, {part.times().begin() + part.repeated, part.times().end()}});
        parts_.push_back(std::move(part));
      }
      line_ = timeline_of(axes);
    }
    for (std::int64_t step = 0; Part& part : parts_) {
      if (!has_times && step > 0) line_.breaks.push_back(step);
      part.first_step = std::exchange(step, step + part.steps());
    }
  }

  const NetcdfFile& opened(const fs::path& path) {
    // A forked rank would share its place in each file with the others.
    if (std::exchange(process_, getpid()) != getpid()) open_.clear();
    const auto known = std::ranges::find(open_, path, &decltype(open_)::value_type::first);
    if (known != open_.end()) return *known->second;
    if (open_.size() == most_open) open_.pop_front();
    return *open_.emplace_back(path, std::make_unique<NetcdfFile>(path)).second;
  }

  at::ScalarType type_;
  std::vector<Part> parts_;
  Timeline line_;
  std::deque<std::pair<fs::path, std::unique_ptr<NetcdfFile>>> open_;
  pid_t process_ = getpid();
};

}  // namespace
}  // namespace detail

Series read_netcdf(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& variables,
                   const NetcdfOptions& options) {
  detail::OptionCheck("read_netcdf")
      .that(options.dtype == at::kFloat || options.dtype == at::kDouble, "dtype",
            c10::getDtypeNames(options.dtype).first,
            "float32 or float64, which can say that a value is missing");
  if (files.empty() || variables.empty())
    throw Error("read_netcdf: there are no ", files.empty() ? "files" : "variables");
  const auto reader = std::make_shared<detail::NetcdfSeries>(
      detail::data_files(files, {".nc", ".nc4"}, "read_netcdf"), variables, options);
  Series series = reader->outline();
  series.read = [reader](std::int64_t first, std::int64_t count) { return reader->read(first, count); };
  if (!series.breaks.empty()) {
    rank_zero_info(detail::concat("the series has ", series.length,
                                  " steps, and its time does not go on evenly at the steps ",
                                  detail::join(series.breaks), "; no window reaches across those"));
  }
  return series;
}

}  // namespace fulmen
