#include "data/netcdf/netcdf_file.h"

#include <array>
#include <iomanip>
#include <map>
#include <netcdf.h>

#include <torch/types.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "data/netcdf/classic_size.h"
#include "data/netcdf/status.h"

namespace fulmen::detail {
namespace {

/// For one read. A damaged header may claim any size.
constexpr double most_values_at_once = 4e9;

std::optional<at::ScalarType> tensor_type_of(nc_type type) {
  static const std::map<nc_type, at::ScalarType> types = {
      {NC_BYTE, at::kChar},   {NC_UBYTE, at::kByte},   {NC_SHORT, at::kShort}, {NC_USHORT, at::kUInt16},
      {NC_INT, at::kInt},     {NC_UINT, at::kUInt32},  {NC_INT64, at::kLong},  {NC_UINT64, at::kUInt64},
      {NC_FLOAT, at::kFloat}, {NC_DOUBLE, at::kDouble}};
  const auto found = types.find(type);
  return found != types.end() ? std::optional(found->second) : std::nullopt;
}

/// `inquire(group, &count, ids)` is one of netCDF-C's functions that list something.
template <class Inquire>
std::vector<int> listed(const Inquire& inquire, int group) {
  int count = 0;
  expect_netcdf(inquire(group, &count, nullptr));
  std::vector<int> ids(static_cast<std::size_t>(count));
  expect_netcdf(inquire(group, &count, ids.data()));
  return ids;
}

/// The group, and those around it.
std::vector<int> with_parents(int group) {
  std::vector<int> groups = {group};
  while (nc_inq_grp_parent(groups.back(), &group) == NC_NOERR) groups.push_back(group);
  return groups;
}

void add_names(int group, const std::string& start, std::vector<std::string>& names) {
  std::array<char, NC_MAX_NAME + 1> name{};
  for (const int id : listed(nc_inq_varids, group)) {
    expect_netcdf(nc_inq_varname(group, id, name.data()));
    names.push_back(start + name.data());
  }
  for (const int inner : listed(nc_inq_grps, group)) {
    expect_netcdf(nc_inq_grpname(inner, name.data()));
    add_names(inner, start + name.data() + '/', names);
  }
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_netcdf() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

NetcdfFile::NetcdfFile(const std::filesystem::path& path) {
  expect_local(path);
  const InputFile file(path);
  const std::string start = file.start();
  if (start.starts_with("GRIB")) throw Error("it is GRIB; convert it to NetCDF, as with `cdo -f nc copy`");
  if (start.starts_with("PK\3\4") || start.starts_with("\x1f\x8b"))
    throw Error("it is a zip or gzip archive; unpack it");
  // netCDF-C takes some names for URLs, but no canonical path.
  const int status = nc_open(std::filesystem::canonical(path).c_str(), NC_NOWRITE, &id_);
  if (status == NC_ENOTNC)
    throw Error("it is no NetCDF file; it starts with ", std::quoted(printable(start.substr(0, 16))));
  expect_netcdf(status);
  try {
    if (const std::uint64_t least = least_classic_size(id_); file.size() < least)
      throw Error("it is cut off: it has ", file.size(), " bytes, and its variables need ", least,
                  "; copy it again");
  } catch (...) {
    nc_close(id_);
    throw;
  }
}

NetcdfFile::~NetcdfFile() {
  const auto lock = lock_netcdf();
  nc_close(id_);
}

NetcdfVariable NetcdfFile::variable(const std::string& path) const {
  const std::size_t slash = path.rfind('/');
  int group = id_;
  int id = 0;
  const bool has_group = slash == std::string::npos || slash == 0 ||
                         nc_inq_grp_full_ncid(id_, path.substr(0, slash).c_str(), &group) == NC_NOERR;
  if (!has_group || nc_inq_varid(group, path.substr(slash + 1).c_str(), &id) != NC_NOERR) {
    std::vector<std::string> names;
    add_names(id_, "", names);
    throw Error("it has no variable ", std::quoted(printable(path)), "; it has ", printable(join(names, 40)));
  }
  NetcdfVariable found(group, id);
  if (!found.has_numbers())
    throw Error("its variable ", std::quoted(printable(path)), " holds no numbers; leave it out");
  return found;
}

NetcdfVariable::NetcdfVariable(int group, int id) : group_(group), id_(id) {
  std::array<char, NC_MAX_NAME + 1> name{};
  std::array<int, NC_MAX_VAR_DIMS> own{};
  int rank = 0;
  expect_netcdf(nc_inq_var(group, id, name.data(), &type_, &rank, own.data(), nullptr));
  name_ = name.data();
  std::vector<int> unlimited;
  for (const int outer : with_parents(group))
    std::ranges::copy(listed(nc_inq_unlimdims, outer), std::back_inserter(unlimited));
  for (int i = 0; i < rank; ++i) {
    std::size_t size = 0;
    expect_netcdf(nc_inq_dim(group, own.at(i), name.data(), &size));
    dimensions_.push_back(
        {name.data(), static_cast<std::int64_t>(size), std::ranges::count(unlimited, own.at(i)) > 0});
  }
}

std::optional<NetcdfVariable> NetcdfVariable::coordinate_of(const Dimension& dimension) const {
  for (const int group : with_parents(group_)) {
    int id = 0;
    if (nc_inq_varid(group, dimension.name.c_str(), &id) != NC_NOERR) continue;
    NetcdfVariable found(group, id);
    if (found.has_numbers() && found.dimensions_.size() == 1 &&
        found.dimensions_.front().size == dimension.size)
      return found;
  }
  return std::nullopt;
}

bool NetcdfVariable::has_numbers() const {
  return tensor_type_of(type_).has_value();
}

std::string NetcdfVariable::text(const char* attribute) const {
  nc_type type = 0;
  std::size_t length = 0;
  if (nc_inq_att(group_, id_, attribute, &type, &length) != NC_NOERR) return {};
  std::string text;
  if (type == NC_CHAR) {
    text.resize(length);
    expect_netcdf(nc_get_att_text(group_, id_, attribute, text.data()));
    text.resize(std::min(length, text.find('\0')));
  } else if (char* string = nullptr; type == NC_STRING && length == 1) {
    expect_netcdf(nc_get_att_string(group_, id_, attribute, &string));
    if (string != nullptr) text = string;
    nc_free_string(1, &string);
  }
  return text;
}

std::vector<double> NetcdfVariable::numbers(const char* attribute) const {
  nc_type type = 0;
  std::size_t length = 0;
  if (nc_inq_att(group_, id_, attribute, &type, &length) != NC_NOERR) return {};
  if (!tensor_type_of(type)) {
    if (const std::optional<double> number = parse_number<double>(text(attribute))) return {*number};
    throw Error("the ", attribute, " of ", std::quoted(printable(name_)), " is ",
                std::quoted(printable(text(attribute))), "; make it a number");
  }
  std::vector<double> values(length);
  expect_netcdf(nc_get_att_double(group_, id_, attribute, values.data()));
  return values;
}

at::Tensor NetcdfVariable::read(std::optional<std::size_t> dimension, std::int64_t first,
                                std::int64_t count) const {
  std::vector<std::int64_t> shape;
  std::ranges::transform(dimensions_, std::back_inserter(shape), &Dimension::size);
  std::vector<std::size_t> starts(shape.size());
  if (dimension) {
    starts.at(*dimension) = static_cast<std::size_t>(first);
    shape.at(*dimension) = count;
  }
  double values = 1;
  for (const std::int64_t size : shape) values *= std::abs(static_cast<double>(size));
  if (values > most_values_at_once) {
    throw Error("its variable ", std::quoted(printable(name_)), " would give ", at::IntArrayRef(shape),
                " at once, which is past the limit of 4 billion values; read fewer steps, or a coarser grid");
  }
  const at::Tensor stored = torch::empty(shape, tensor_type_of(type_).value());
  const std::vector<std::size_t> counts(shape.begin(), shape.end());
  if (stored.numel() > 0)
    expect_netcdf(nc_get_vara(group_, id_, starts.data(), counts.data(), stored.data_ptr()));
  return decoded(stored);
}

// The arithmetic is in the type of the attributes, as the CF conventions ask.
at::Tensor NetcdfVariable::decoded(const at::Tensor& stored) const {
  const auto is_single = [&](const char* attribute) {
    nc_type type = NC_FLOAT;
    return nc_inq_atttype(group_, id_, attribute, &type) != NC_NOERR || type == NC_FLOAT;
  };
  const std::vector<double> factor = numbers("scale_factor");
  const std::vector<double> offset = numbers("add_offset");
  const bool fits_single = (stored.element_size() <= 2 || type_ == NC_FLOAT) && is_single("scale_factor") &&
                           is_single("add_offset") && (offset.empty() || !factor.empty());
  at::Tensor values = stored.to(fits_single ? at::kFloat : at::kDouble);

  std::vector<double> marks = numbers("_FillValue");
  if (marks.empty() && stored.is_floating_point()) marks = {NC_FILL_DOUBLE};  // It has never been written.
  std::ranges::copy(numbers("missing_value"), std::back_inserter(marks));
  const auto mark_missing = [&] {
    for (const double mark : marks)
      values.masked_fill_(values == (type_ == NC_FLOAT ? static_cast<float>(mark) : mark), NAN);
  };
  mark_missing();
  if (lower_case(text("_Unsigned")) == "true" && !stored.is_floating_point()) {
    values = torch::where(values < 0, values + std::ldexp(1.0, 8 * static_cast<int>(stored.element_size())),
                          values);
    mark_missing();
  }
  if (!factor.empty()) values.mul_(factor.front());
  if (!offset.empty()) values.add_(offset.front());
  return values;
}

}  // namespace fulmen::detail
