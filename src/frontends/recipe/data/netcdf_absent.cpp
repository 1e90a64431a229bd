#include "frontends/recipe/data/data_readers.h"

namespace fulmen::detail {

Series read_netcdf_series(const std::filesystem::path& path, const std::vector<std::string>& /*variables*/,
                          const DataOptions& /*options*/) {
  throw Error(
      "the data ", path,
      " is NetCDF, and this command was built without fulmen::netcdf; install netCDF-C, and build with "
      "FULMEN_BUILD_NETCDF=ON");
}

}  // namespace fulmen::detail
