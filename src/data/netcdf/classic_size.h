#pragma once

#include <cstdint>

namespace fulmen::detail {

/// The fewest bytes that hold all which an open file of NetCDF 3 declares; 0 for NetCDF 4. netCDF-C reads
/// zeros past the end of the former, and says nothing.
std::uint64_t least_classic_size(int file);

}  // namespace fulmen::detail
