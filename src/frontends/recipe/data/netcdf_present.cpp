#include <fulmen/netcdf/netcdf.h>

#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

Series read_netcdf_series(const std::filesystem::path& path, const std::vector<std::string>& variables,
                          const DataOptions& options) {
  // float64 rounds least, and the model's own type is taken from there.
  return read_netcdf(path, variables,
                     {.dtype = at::kDouble,
                      .grid_dimensions = options.grid_dimensions,
                      .time_dimension = options.time_dimension});
}

}  // namespace fulmen::detail
