#include "frontends/recipe/data/data_schema.h"

#include "base/core/text.h"
#include "frontends/recipe/model/settings.h"

namespace fulmen::detail {
namespace {

void take_columns(const char* name, std::vector<std::string>& setting,
                  const std::vector<std::string>& settled) {
  if (settled.empty()) return;
  if (std::ranges::equal(setting, settled, {}, lower_case, lower_case)) setting = settled;
  take_settled(name, setting, settled);
}

}  // namespace

std::vector<double> ColumnEncoding::category_codes() const {
  if (codes || !categories) return codes.value_or(std::vector<double>());
  std::vector<double> numbers;
  std::vector<double> places;
  std::set<double> distinct;
  for (const std::string& text : *categories) {
    numbers.push_back(parse_number<double>(text).value_or(NAN));
    if (std::isfinite(numbers.back())) distinct.insert(numbers.back());
    places.push_back(text.empty() ? NAN : static_cast<double>(places.size()));
  }
  return std::ssize(distinct) + std::ranges::count(*categories, "") == std::ssize(numbers) ? numbers : places;
}

void DataSchema::rule(DataOptions& options) const {
  if (!classes.empty()) take_settled("data.classes", options.classes, classes);
  if (format.value_or(DataFormat::table) == DataFormat::table) {
    take_columns("data.inputs", options.inputs, columns);
    take_columns("data.target", options.target.names, targets);
  } else {  // Each file may have its own names for its arrays.
    fill_in(options.inputs, columns);
    fill_in(options.target.names, targets);
  }
  take_settled("data.prepare", options.prepare, std::optional(!encodings.empty()));
  if (is_from_version_1) return;
  fill_in(options.allow_missing, std::optional(allow_missing));
  // A file refuses to be read with most wrong options, but not with these two.
  fill_in(options.table.decimal_point, table.decimal_point);
  for (const std::string& text : table.missing_values) {
    if (std::ranges::count(options.table.missing_values, text) == 0)
      options.table.missing_values.push_back(text);
  }
  if (format == DataFormat::images) {
    fill_in(options.images.crop_fraction, images.crop_fraction);
    take_settled("data.images.gray", options.images.gray, images.gray);
    take_settled("data.images.mean", options.images.mean, images.mean);
    take_settled("data.images.size", options.images.size, images.size);
    take_settled("data.images.std", options.images.std, images.std);
  }
  if (format == DataFormat::series) {
    const WindowSection& window = series.window;
    fill_in(options.grid_dimensions, series.grid_dimensions);
    fill_in(options.time_dimension, series.time_dimension);
    take_settled("data.window.future", options.window.future, window.future);
    take_settled("data.window.past", options.window.past, window.past);
    fill_in(options.window.rollout, window.rollout);
    fill_in(options.window.stride, window.stride);
  }
  if (format == DataFormat::tokens) {
    fill_in(options.tokens.dtype, tokens.dtype);
    fill_in(options.tokens.length, tokens.length);
    fill_in(options.tokens.vocab_size, tokens.vocab_size);
  }
}

void add_defaults(DataOptions& options) {
  fill_in(options.allow_missing, std::optional(false));
  fill_in(options.images.crop_fraction, std::optional(0.875));
  fill_in(options.images.gray, std::optional(false));
  fill_in(options.images.mean, {0.485, 0.456, 0.406});
  fill_in(options.images.size, std::optional<std::int64_t>(224));
  fill_in(options.images.std, {0.229, 0.224, 0.225});
  fill_in(options.prepare, std::optional(false));
  fill_in(options.target.names, {"y"});
}

}  // namespace fulmen::detail
