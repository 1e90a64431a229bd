#pragma once

#include <filesystem>
#include <initializer_list>
#include <string>
#include <vector>

#include <fulmen/data/windows.h>

// NetCDF 3 and 4, from local files. Link with fulmen::netcdf.
namespace fulmen {

struct NetcdfOptions {
  /// `torch::kFloat` or `torch::kDouble`.
  at::ScalarType dtype = at::kFloat;
  /// How many of a variable's last dimensions are the grid. By default, all that the variable with the fewest
  /// has, but for a first one whose coordinate says that it is vertical.
  std::optional<Count> grid_dimensions = std::nullopt;
  /// By default, the dimension whose coordinate says that it is time, or else the unlimited one, or "time".
  std::string time_dimension = {};
};

/// Variables along time, with steps of the shape [channels, grid...]. A variable with levels has a channel
/// for each, and one without time is repeated. A variable in a group is called "group/name".
///
/// A folder stands for its `.nc` and `.nc4` files. Files are put in the order of their times, and the series
/// has a break wherever a step is missing, or a file does not go on from the last. Steps that a file repeats
/// from the last count once.
///
/// `scale_factor` and `add_offset` are applied, and `_FillValue` and `missing_value` become NaN. Steps are
/// read when they are asked for, so the files may be larger than the memory, and must not be rewritten
/// meanwhile.
Series read_netcdf(const std::vector<std::filesystem::path>& files, const std::vector<std::string>& variables,
                   const NetcdfOptions& options = {});

inline Series read_netcdf(std::initializer_list<std::filesystem::path> files,
                          const std::vector<std::string>& variables, const NetcdfOptions& options = {}) {
  return read_netcdf(std::vector(files), variables, options);
}

inline Series read_netcdf(const std::filesystem::path& file, const std::vector<std::string>& variables,
                          const NetcdfOptions& options = {}) {
  return read_netcdf({file}, variables, options);
}

}  // namespace fulmen
