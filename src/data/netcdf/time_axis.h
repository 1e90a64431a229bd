#pragma once

#include <optional>
#include <string>
#include <vector>

namespace fulmen::detail {

/// A file's time coordinate, as the CF conventions have it.
struct TimeAxis {
  std::string calendar;
  /// As in "hours since 1979-01-01 00:00".
  std::string units;
  std::vector<double> values;

  /// Those of its unit, if it has one of time.
  std::optional<double> seconds() const;
  /// Gives the values the `other`'s units. Throws if nothing says how the two compare.
  void convert_to(const TimeAxis& other);
};

/// How files make one series.
struct Timeline {
  /// `Series::breaks`.
  std::vector<std::int64_t> breaks;
  /// The usual time from one step to the next, if there are two.
  std::optional<double> interval;
};

/// Each axis has rising values, in the same units, and none starts before the one before it. Files whose
/// times overlap are runs of their own, such as an ensemble's members, so then none goes on from another.
Timeline timeline_of(const std::vector<TimeAxis>& axes);

}  // namespace fulmen::detail
