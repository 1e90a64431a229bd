#pragma once

#include <fulmen/data/windows.h>

namespace fulmen::detail {

/// The windows of a series, numbered along time.
class SeriesWindows {
 public:
  SeriesWindows(Series series, const WindowOptions& options);

  std::int64_t size() const { return size_; }
  /// How many later windows have some of a window's steps too. It is never 0, so that a split keeps the
  /// order.
  std::int64_t overlap() const { return std::max<std::int64_t>((steps_ - 1) / options_.stride, 1); }
  std::int64_t first_step_of(std::int64_t index) const;
  torch::data::Example<> operator()(std::int64_t index) const;

 private:
  /// Steps between two breaks.
  struct Stretch {
    std::int64_t first_step, first_window;
  };

  Series series_;
  WindowOptions options_;
  std::int64_t steps_ = 0;
  std::vector<Stretch> stretches_;
  std::int64_t size_ = 0;
};

}  // namespace fulmen::detail
