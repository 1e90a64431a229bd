#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <fulmen/data/indexed.h>

namespace fulmen {

/// Values along time, which need not be in memory.
struct Series {
  /// The steps that do not follow from the one before, in rising order. No window reaches across one.
  std::vector<std::int64_t> breaks = {};
  /// For a series of named variables: that of each channel, which is a step's first dimension.
  std::vector<std::string> channels = {};
  /// What each of those variables holds, as in `"K" on [lat (falling), lon]`.
  std::map<std::string, std::string> descriptions = {};
  /// The usual seconds from one step to the next, if they are known.
  std::optional<double> interval = std::nullopt;
  /// The number of steps.
  std::int64_t length = 0;
  /// Gives `count` steps from `first` on, along the first dimension. Workers call it at the same time.
  std::function<at::Tensor(std::int64_t first, std::int64_t count)> read = {};
};

struct WindowOptions {
  /// The steps of a window that are its target.
  Count future = 1;
  /// The steps before those, which are its data.
  Count past = 1;
  /// The steps from the start of one window to that of the next.
  Count stride = 1;
};

/// Windows of a series: the data is [batch, past, ...], and the target [batch, future, ...]. Only a batch's
/// own steps are ever copied. A split keeps the windows in order, and leaves out those that overlap the next
/// part.
Loader<torch::data::Example<>> window_loader(Series series, const WindowOptions& windows,
                                             const LoaderOptions& options = {});
/// The same for a tensor whose first dimension is time.
Loader<torch::data::Example<>> window_loader(at::Tensor series, const WindowOptions& windows,
                                             const LoaderOptions& options = {});

}  // namespace fulmen
