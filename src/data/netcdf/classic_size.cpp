#include "data/netcdf/classic_size.h"

#include <array>
#include <cmath>
#include <cstring>
#include <netcdf.h>

#include "data/netcdf/status.h"

namespace fulmen::detail {
namespace {

double padded(double bytes) {
  return 4 * std::ceil(bytes / 4);
}

/// Follows the grammar of the format's specification. Sizes are doubles, which a damaged header cannot
/// overflow.
class ClassicSizes {
 public:
  ClassicSizes(int file, int format)
      : file_(file), count_(format == NC_FORMAT_CDF5 ? 8 : 4), offset_(format == NC_FORMAT_CLASSIC ? 4 : 8) {
    expect_netcdf(nc_inq(file, &dimensions_, &variables_, nullptr, &unlimited_));
  }

  double header() {
    double bytes = 4 + count_ + list() + attributes(NC_GLOBAL) + list();
    for (int i = 0; i < dimensions_; ++i) {
      expect_netcdf(nc_inq_dimname(file_, i, name_.data()));
      bytes += name() + count_;
    }
    for (int i = 0; i < variables_; ++i) {
      int rank = 0;
      expect_netcdf(nc_inq_var(file_, i, name_.data(), nullptr, &rank, nullptr, nullptr));
      bytes += name();
      bytes += ((rank + 2) * count_) + attributes(i) + 4 + offset_;
    }
    return bytes;
  }

  double data() const {
    double fixed = 0;
    std::vector<double> of_a_record;
    for (int i = 0; i < variables_; ++i) {
      std::array<int, NC_MAX_VAR_DIMS> own{};
      nc_type type = 0;
      int rank = 0;
      expect_netcdf(nc_inq_var(file_, i, nullptr, &type, &rank, own.data(), nullptr));
      const bool has_records = rank > 0 && own.front() == unlimited_;
      double bytes = width_of(type);
      for (int k = has_records ? 1 : 0; k < rank; ++k) bytes *= length_of(own.at(k));
      has_records ? of_a_record.push_back(bytes) : void(fixed += padded(bytes));
    }
    double record = 0;
    for (const double bytes : of_a_record) record += of_a_record.size() > 1 ? padded(bytes) : bytes;
    return fixed + (record > 0 ? record * length_of(unlimited_) : 0);
  }

 private:
  double list() const { return 4 + count_; }
  double name() const { return count_ + padded(static_cast<double>(std::strlen(name_.data()))); }

  double width_of(nc_type type) const {
    std::size_t width = 0;
    expect_netcdf(nc_inq_type(file_, type, nullptr, &width));
    return static_cast<double>(width);
  }

  double length_of(int dimension) const {
    std::size_t length = 0;
    expect_netcdf(nc_inq_dimlen(file_, dimension, &length));
    return static_cast<double>(length);
  }

  double attributes(int variable) {
    int attributes = 0;
    expect_netcdf(nc_inq_varnatts(file_, variable, &attributes));
    double bytes = list();
    for (int i = 0; i < attributes; ++i) {
      nc_type type = 0;
      std::size_t length = 0;
      expect_netcdf(nc_inq_attname(file_, variable, i, name_.data()));
      expect_netcdf(nc_inq_att(file_, variable, name_.data(), &type, &length));
      bytes += name() + 4 + count_ + padded(static_cast<double>(length) * width_of(type));
    }
    return bytes;
  }

  int file_;
  /// The bytes of a count, and of a place in the file.
  double count_, offset_;
  int dimensions_ = 0, variables_ = 0, unlimited_ = -1;
  std::array<char, NC_MAX_NAME + 1> name_{};
};

}  // namespace

std::uint64_t least_classic_size(int file) {
  int format = 0;
  expect_netcdf(nc_inq_format(file, &format));
  if (format == NC_FORMAT_NETCDF4 || format == NC_FORMAT_NETCDF4_CLASSIC) return 0;
  ClassicSizes sizes(file, format);
  constexpr double last_padding = 3;
  return static_cast<std::uint64_t>(std::min(sizes.header() + sizes.data() - last_padding, 1e19));
}

}  // namespace fulmen::detail
