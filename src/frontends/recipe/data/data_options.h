#pragma once

#include <fulmen/arrow/table.h>
#include <fulmen/cli/binding.h>
#include <fulmen/fulmen.h>

namespace fulmen::detail {

enum class DataFormat : std::uint8_t { arrays, images, table, tokens, series };
inline std::vector<std::string> option_names(DataFormat /*unused*/) {
  return {"arrays", "images", "table", "tokens", "series"};
}

enum class TokenType : std::uint8_t { uint8, uint16, uint32 };
inline std::vector<std::string> option_names(TokenType /*unused*/) {
  return {"uint8", "uint16", "uint32"};
}

enum class SplitOrder : std::uint8_t { random, ordered };
inline std::vector<std::string> option_names(SplitOrder /*unused*/) {
  return {"random", "ordered"};
}

/// What is left out comes from the checkpoint, or else is as for most models that were trained on ImageNet.
struct ImageSection {
  /// Whether training has a random resized crop and a random flip.
  bool augment = true;
  /// Otherwise, and in evaluation, the square is this share of the image's shorter side: 0.875 by default.
  std::optional<double> crop_fraction;
  /// Whether the model gets one channel, and not three.
  std::optional<bool> gray;
  /// A larger image is refused.
  std::int64_t max_pixels = 100'000'000;
  /// Each channel's mean, for values from 0 to 1. By default it is ImageNet's.
  std::vector<double> mean;
  /// The side of the square that the model gets: 224 by default.
  std::optional<std::int64_t> size;
  /// Each channel's deviation. By default it is ImageNet's.
  std::vector<double> std;
  FULMEN_FIELDS(augment, crop_fraction, gray, max_pixels, mean, size, std)
};

struct TokenSection {
  /// The type of the tokens in a flat file.
  std::optional<TokenType> dtype;
  /// The bytes before the first token in a flat file.
  std::int64_t header_bytes = 0;
  /// The tokens in a window.
  std::optional<std::int64_t> length;
  /// The tokens from one window to the next. By default it is `length`.
  std::optional<std::int64_t> stride;
  /// If it is set, a token that is not below it is an error.
  std::optional<std::int64_t> vocab_size;
  FULMEN_FIELDS(dtype, header_bytes, length, stride, vocab_size)
};

/// Each is 1 unless it is set, here or in the checkpoint.
struct WindowSection {
  /// The steps that the model gives: 1 by default.
  std::optional<std::int64_t> future;
  /// The steps that it takes: 1 by default.
  std::optional<std::int64_t> past;
  /// How often it runs for one window, each time on its own outputs: once by default. The loss covers all
  /// runs.
  std::optional<std::int64_t> rollout;
  /// The steps from one window to the next: 1 by default.
  std::optional<std::int64_t> stride;
  FULMEN_FIELDS(future, past, rollout, stride)

  bool is_set() const { return future || past || rollout || stride; }
};

/// The `data` section. These comments are its reference.
struct DataOptions {
  /// Whether a table's missing inputs become NaN. Otherwise they are an error, unless `prepare` is set.
  std::optional<bool> allow_missing;
  /// The samples in a batch, on each rank.
  std::int64_t batch_size = 32;
  /// Columns that `prepare` takes for text, even if they hold numbers.
  std::vector<std::string> categories;
  /// The classes of a table or of a folder of images, from number 0 on. By default their names are sorted.
  std::vector<std::string> classes;
  /// Whether training leaves out a last batch that is short.
  bool drop_last = false;
  /// The kind of data. By default the endings of the files' names tell it.
  std::optional<DataFormat> format;
  /// How many of a NetCDF variable's last dimensions are the grid. Any before those are levels. By default
  /// the file tells.
  std::optional<std::int64_t> grid_dimensions;
  /// How an image becomes an input.
  ImageSection images;
  /// The arrays, columns or variables that the model takes, in order. By default it is the array `x`, or all
  /// columns but the target. A model with several inputs gets one column for each.
  std::vector<std::string> inputs;
  /// Columns or arrays that `predict` copies into a table of predictions, such as an id.
  NameList keep;
  /// The threads that load batches.
  std::int64_t num_workers = 0;
  /// The file or the folder that `predict` reads.
  std::filesystem::path predict;
  /// Whether a table's numbers are scaled, its gaps filled and its text encoded.
  std::optional<bool> prepare;
  /// Whether each epoch of training has an order of its own.
  bool shuffle = true;
  /// Which samples `val_fraction` takes: random ones by default, or the last ones.
  std::optional<SplitOrder> split;
  /// How a CSV file is read.
  TableOptions table;
  /// The array, column or variable that the loss compares with, or a list of them. By default it is `y`, or a
  /// series' inputs.
  NameList target;
  /// The file or the folder that `test` reads.
  std::filesystem::path test;
  /// The name of a NetCDF file's dimension for time. By default the file tells.
  std::string time_dimension;
  /// How a file of tokens is read.
  TokenSection tokens;
  /// The file or the folder that `fit` trains on.
  std::filesystem::path train;
  /// The file or the folder that validates.
  std::filesystem::path val;
  /// The share of `train` that validates and is never trained on, in place of `val`.
  std::optional<double> val_fraction;
  /// How a series is cut into samples.
  WindowSection window;
  FULMEN_FIELDS(allow_missing, batch_size, categories, classes, drop_last, format, grid_dimensions, images,
                inputs, keep, num_workers, predict, prepare, shuffle, split, table, target, test,
                time_dimension, tokens, train, val, val_fraction, window)
};

}  // namespace fulmen::detail
