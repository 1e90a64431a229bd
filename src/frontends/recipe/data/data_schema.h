#pragma once

#include "frontends/recipe/data/data_options.h"

namespace fulmen::detail {

/// How `data.prepare` turns one column into numbers.
struct ColumnEncoding {
  /// For text: the values that each get a 1 of their own. Any other gives zeros.
  std::optional<std::vector<std::string>> categories;
  /// For numbers. A missing one becomes the mean.
  at::Tensor mean, deviation;
  /// Whether one more input says that it was missing.
  bool flags_missing = false;
  /// For text that a file of `fulmen export` encodes itself: the number that it takes for each category.
  std::optional<std::vector<double>> codes = std::nullopt;
  FULMEN_FIELDS(categories, mean, deviation, flags_missing, codes)

  /// Whether the model's file does the encoding.
  bool is_raw() const { return categories ? codes.has_value() : !mean.defined(); }
  /// If all categories are numbers, each is its own code, and else its place is. An empty cell's is NaN.
  std::vector<double> category_codes() const;
};

/// How the training data was divided. It holds for that very data alone.
struct DataSplit {
  double fraction = 0;
  SplitOrder order = SplitOrder::random;
  FULMEN_FIELDS(fraction, order)
};

/// What a model of a series has been trained on.
struct SeriesSchema {
  WindowSection window;
  std::optional<std::int64_t> grid_dimensions;
  std::string time_dimension;
  /// The variable of each channel of one step of the target.
  std::vector<std::string> target_channels;
  /// As in `Series`.
  std::map<std::string, std::string> descriptions;
  std::optional<double> interval;
  FULMEN_FIELDS(window, grid_dimensions, time_dimension, target_channels, descriptions, interval)
};

/// What the fit has done to its data, and so what is done to all later data. Every checkpoint has it.
struct DataSchema {
  std::optional<DataFormat> format;
  /// The columns or the arrays.
  std::vector<std::string> columns, targets;
  std::vector<std::string> classes;
  /// One for each column, if they are prepared.
  std::vector<ColumnEncoding> encodings;
  bool allow_missing = false;
  TableOptions table;
  ImageSection images;
  TokenSection tokens;
  SeriesSchema series;
  /// Where the training data was, and its contents.
  std::filesystem::path source;
  std::string fingerprint;
  std::optional<DataSplit> split;
  std::optional<std::int64_t> training_samples;
  /// A checkpoint of that format has only the columns, the classes and that count. Its run goes on as it was.
  bool is_from_version_1 = false;
  FULMEN_FIELDS(format, columns, targets, classes, encodings, allow_missing, table, source, fingerprint,
                images, tokens, split, is_from_version_1, training_samples, series)

  /// Fills in the `options` that are left out. Throws if one contradicts the fit.
  void rule(DataOptions& options) const;
};

/// Fills in what is still left out.
void add_defaults(DataOptions& options);

}  // namespace fulmen::detail
