#include "data/loaders/windows.h"

#include <algorithm>

#include "base/core/text.h"

namespace fulmen {
namespace detail {

SeriesWindows::SeriesWindows(Series series, const WindowOptions& options)
    : series_(std::move(series)), options_(options) {
  const OptionCheck check("window_loader");
  check.at_least(0, "future", options.future);
  check.at_least(1, "past", options.past);
  check.at_least(1, "stride", options.stride);
  if (!series_.read) throw Error("window_loader: the series has no read function");
  std::vector<std::int64_t> ends = series_.breaks;
  ends.push_back(series_.length);
  check.that(ends.front() >= 0 && std::ranges::is_sorted(ends), "the series' breaks", join(series_.breaks),
             concat("rising numbers from 0 to its length, ", series_.length));

  std::int64_t longest = 0;
  for (std::int64_t first = 0; const std::int64_t end : ends) {
    longest = std::max(longest, end - first);
    if (end - first - options.past >= options.future) {
      steps_ = options.past + options.future;
      stretches_.push_back({first, size_});
      size_ += ((end - first - steps_) / options.stride) + 1;
    }
    first = end;
  }
  if (size_ > 0) return;
  throw Error("window_loader: a window has ", options.past, " past and ", options.future,
              " future steps, and the series has ", longest,
              series_.breaks.empty() ? "" : " at most between its breaks", "; make the window shorter");
}

std::int64_t SeriesWindows::first_step_of(std::int64_t index) const {
  const Stretch& stretch =
      *std::prev(std::ranges::upper_bound(stretches_, index, {}, &Stretch::first_window));
  return stretch.first_step + ((index - stretch.first_window) * options_.stride);
}

torch::data::Example<> SeriesWindows::operator()(std::int64_t index) const {
  const at::Tensor window = series_.read(first_step_of(index), steps_);
  if (!window.defined() || window.dim() == 0 || window.size(0) != steps_)
    throw Error("the series gives ", tensor_text(window), " for ", steps_,
                " steps; put the steps in the first dimension");
  return {window.slice(0, 0, options_.past), window.slice(0, options_.past)};
}

}  // namespace detail

Loader<torch::data::Example<>> window_loader(Series series, const WindowOptions& windows,
                                             const LoaderOptions& options) {
  const detail::SeriesWindows all(std::move(series), windows);
  return detail::with_overlap(dataset_loader(all.size(), all, options), all.overlap());
}

Loader<torch::data::Example<>> window_loader(at::Tensor series, const WindowOptions& windows,
                                             const LoaderOptions& options) {
  if (!series.defined() || series.dim() == 0)
    throw Error("window_loader: the series is ", detail::tensor_text(series),
                "; give it a first dimension for time");
  const std::int64_t length = series.size(0);
  const auto read = [all = std::move(series)](std::int64_t first, std::int64_t count) {
    return all.narrow(0, first, count);
  };
  return window_loader(Series{.length = length, .read = read}, windows, options);
}

}  // namespace fulmen
