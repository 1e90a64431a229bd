#include "data/netcdf/layout.h"

#include <iomanip>
#include <set>

#include <torch/types.h>

#include "base/core/text.h"

namespace fulmen::detail {
namespace {

using Dimension = NetcdfVariable::Dimension;

/// The higher, the more the file says that this dimension is time.
int signs_of_time(const NetcdfVariable& variable, const Dimension& dimension) {
  const std::optional<NetcdfVariable> values = variable.coordinate_of(dimension);
  if (values && (values->text("units").find(" since ") != std::string::npos || values->text("axis") == "T" ||
                 values->text("standard_name") == "time")) {
    return 3;
  }
  if (lower_case(dimension.name) == "time") return 2;
  return dimension.is_unlimited ? 1 : 0;
}

std::string time_dimension_of(const std::vector<NetcdfVariable>& variables, const std::string& given) {
  std::map<int, std::set<std::string>> by_signs;
  std::set<std::string> all;
  for (const NetcdfVariable& variable : variables) {
    for (const Dimension& dimension : variable.dimensions()) {
      by_signs[signs_of_time(variable, dimension)].insert(dimension.name);
      all.insert(dimension.name);
    }
  }
  if (all.contains(given)) return given;
  by_signs.erase(0);
  if (given.empty() && !by_signs.empty() && by_signs.rbegin()->second.size() == 1)
    return *by_signs.rbegin()->second.begin();
  throw Error(
      "the variables have the dimensions ", printable(join(all)), ", and ",
      given.empty() ? "nothing says which is time" : concat("none is ", std::quoted(printable(given))),
      "; name one as the time_dimension");
}

std::vector<Dimension> dimensions_but(const std::string& time, const NetcdfVariable& variable) {
  std::vector<Dimension> others = variable.dimensions();
  std::erase_if(others, [&](const Dimension& dimension) { return dimension.name == time; });
  return others;
}

std::string form_of(std::span<const Dimension> dimensions) {
  std::vector<std::string> parts;
  for (const Dimension& dimension : dimensions)
    parts.push_back(concat(printable(dimension.name), '(', dimension.size, ')'));
  return '[' + join(parts) + ']';
}

bool is_vertical(const NetcdfVariable& variable, const Dimension& dimension) {
  static const std::set<std::string> pressures = {"hpa", "mb", "mbar", "millibar", "millibars", "pa"};
  const std::optional<NetcdfVariable> values = variable.coordinate_of(dimension);
  return values && (values->text("axis") == "Z" || !values->text("positive").empty() ||
                    pressures.contains(lower_case(values->text("units"))));
}

std::vector<Dimension> grid_of(const std::vector<NetcdfVariable>& all, const std::string& time,
                               std::optional<Count> wanted) {
  const NetcdfVariable& plainest = *std::ranges::min_element(
      all, {}, [&](const NetcdfVariable& variable) { return dimensions_but(time, variable).size(); });
  const std::vector<Dimension> own = dimensions_but(time, plainest);
  const std::int64_t most = std::ssize(own);
  const std::int64_t count =
      wanted.value_or(most > 0 && is_vertical(plainest, own.front()) ? most - 1 : most);
  if (count >= 0 && count <= most) return {own.end() - count, own.end()};
  throw Error("its variable ", std::quoted(printable(plainest.name())), " has the dimensions ", form_of(own),
              ", and grid_dimensions is ", count, "; make that at most ", most);
}

/// Without the sizes, as a model may take another resolution.
std::string description_of(const NetcdfVariable& variable, const std::vector<Dimension>& dimensions) {
  std::vector<std::string> parts;
  for (const Dimension& dimension : dimensions) {
    parts.push_back(printable(dimension.name));
    const std::optional<NetcdfVariable> coordinate = variable.coordinate_of(dimension);
    if (!coordinate || dimension.size < 2) continue;
    const at::Tensor first = coordinate->read(0, 0, 2);
    parts.back() += (first[1] < first[0]).item<bool>() ? " (falling)" : "";
  }
  return concat(std::quoted(printable(variable.text("units"))), " on [", join(parts), ']');
}

TimeAxis axis_of(const NetcdfVariable& coordinate) {
  const at::Tensor values = coordinate.read().to(at::kDouble);
  const auto* const first = values.const_data_ptr<double>();
  TimeAxis axis{coordinate.text("calendar"), coordinate.text("units"), {first, first + values.numel()}};
  for (std::size_t i = 0; i < axis.values.size(); ++i) {
    if (std::isfinite(axis.values[i]) && (i == 0 || axis.values[i] > axis.values[i - 1])) continue;
    throw Error(
        "its ", std::quoted(printable(coordinate.name())), " is ", number_text(axis.values[i]), " at step ",
        i, ", and must rise from step to step; sort the file by time, and drop the steps that it repeats");
  }
  return axis;
}

}  // namespace

NetcdfLayout::NetcdfLayout(const NetcdfFile& file, const std::vector<std::string>& variables,
                           const NetcdfOptions& options) {
  std::vector<NetcdfVariable> all;
  all.reserve(variables.size());
  for (const std::string& name : variables) all.push_back(file.variable(name));
  const std::string time_dimension = time_dimension_of(all, options.time_dimension);
  const std::vector<Dimension> common = grid_of(all, time_dimension, options.grid_dimensions);
  std::ranges::transform(common, std::back_inserter(grid), &Dimension::size);

  for (const NetcdfVariable& variable : all) {
    const std::vector<Dimension> own = dimensions_but(time_dimension, variable);
    Field field{.name = variables[fields.size()],
                .units = variable.text("units"),
                .time = {},
                .channels = 1,
                .form = form_of(own),
                .description = description_of(variable, own)};
    if (form_of(std::span(own).last(common.size())) != form_of(common) ||
        own.size() + 1 < variable.dimensions().size()) {
      throw Error("its variable ", std::quoted(printable(field.name)), " has the dimensions ", field.form,
                  ", which do not end in another's ", form_of(common), "; put all on one grid");
    }
    for (const Dimension& level : std::span(own).first(own.size() - common.size()))
      field.channels *= level.size;
    for (std::size_t i = 0; const Dimension& dimension : variable.dimensions()) {
      const std::optional<NetcdfVariable> values = variable.coordinate_of(dimension);
      if (dimension.name == time_dimension) {
        field.time = i;
        steps = dimension.size;
        if (values) times = axis_of(*values);
      } else if (values) {
        coordinates[dimension.name] = values->read().to(at::kDouble);
      }
      ++i;
    }
    fields.push_back(std::move(field));
  }
}

void NetcdfLayout::expect_like(const NetcdfLayout& first) const {
  const auto described = [](const Field& field) {
    return concat(field.form, " in ", std::quoted(printable(field.units)));
  };
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (described(fields[i]) == described(first.fields[i])) continue;
    throw Error("its variable ", std::quoted(printable(fields[i].name)), " is ", described(fields[i]),
                ", and the first file's is ", described(first.fields[i]),
                "; give all files one grid, and the same units");
  }
  for (const auto& [name, values] : coordinates) {
    if (!first.coordinates.contains(name) ||
        values.allclose(first.coordinates.at(name), 1e-5, 1e-8, /*equal_nan=*/true))
      continue;
    throw Error("its ", std::quoted(printable(name)),
                " has other values than the first file's; give all files one grid");
  }
}

at::Tensor NetcdfLayout::read(const NetcdfFile& file, std::int64_t first, std::int64_t count,
                              at::ScalarType type) const {
  std::vector<at::Tensor> parts;
  for (const Field& field : fields) {
    const at::Tensor values = file.variable(field.name).read(field.time, first, count).to(type);
    std::vector<std::int64_t> shape = {field.time ? count : 1, field.channels};
    std::ranges::copy(grid, std::back_inserter(shape));
    const at::Tensor own =
        (field.time ? values.movedim(static_cast<std::int64_t>(*field.time), 0) : values).reshape(shape);
    shape.front() = count;
    parts.push_back(own.expand(shape));
  }
  return torch::cat(parts, 1).contiguous();
}

}  // namespace fulmen::detail
