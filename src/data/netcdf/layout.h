#pragma once

#include <map>

#include <fulmen/netcdf/netcdf.h>

#include "data/netcdf/netcdf_file.h"
#include "data/netcdf/time_axis.h"

namespace fulmen::detail {

/// How some variables of one file make the steps of a series.
struct NetcdfLayout {
  struct Field {
    std::string name;
    std::string units;
    /// The place of time among its dimensions, if it has that.
    std::optional<std::size_t> time;
    std::int64_t channels = 1;
    /// Its other dimensions, as in "[level(3), y(8), x(8)]".
    std::string form;
    /// `Series::descriptions`.
    std::string description = {};
  };

  NetcdfLayout(const NetcdfFile& file, const std::vector<std::string>& variables,
               const NetcdfOptions& options);

  /// Throws unless its steps can follow those of the `first` file.
  void expect_like(const NetcdfLayout& first) const;
  /// In the shape [count, channels, grid...].
  at::Tensor read(const NetcdfFile& file, std::int64_t first, std::int64_t count, at::ScalarType type) const;

  std::vector<Field> fields;
  std::vector<std::int64_t> grid;
  /// The values of those other dimensions that have any, by name.
  std::map<std::string, at::Tensor> coordinates;
  std::int64_t steps = 0;
  /// It has no values if the file has no coordinate for time.
  TimeAxis times;
};

}  // namespace fulmen::detail
