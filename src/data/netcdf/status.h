#pragma once

#include <netcdf.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {

/// Throws netCDF-C's message, unless the status is that of success.
inline void expect_netcdf(int status) {
  if (status != NC_NOERR)
    throw Error(nc_strerror(status), "; check that the file is whole, and that nothing is writing to it");
}

}  // namespace fulmen::detail
