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
  bool augment = true;
  std::optional<double> crop_fraction;
  std::optional<bool> gray;
  std::int64_t max_pixels = 100'000'000;
  std::vector<double> mean;
  std::optional<std::int64_t> size;
  std::vector<double> std;
  FULMEN_FIELDS(augment, crop_fraction, gray, max_pixels, mean, size, std)
};

struct TokenSection {
  std::optional<TokenType> dtype;
  std::int64_t header_bytes = 0;
  std::optional<std::int64_t> length;
  std::optional<std::int64_t> stride;
  std::optional<std::int64_t> vocab_size;
  FULMEN_FIELDS(dtype, header_bytes, length, stride, vocab_size)
};

/// Each is 1 unless it is set, here or in the checkpoint.
struct WindowSection {
  /// The steps that the model gives, and that it takes.
  std::optional<std::int64_t> future, past;
  /// How often the model runs for one window, each time on its own outputs.
  std::optional<std::int64_t> rollout;
  std::optional<std::int64_t> stride;
  FULMEN_FIELDS(future, past, rollout, stride)

  bool is_set() const { return future || past || rollout || stride; }
};

/// The `data` section. docs/python-models.md describes it.
struct DataOptions {
  std::optional<bool> allow_missing;
  std::int64_t batch_size = 32;
  /// Columns that `prepare` takes for text, even if they hold numbers.
  std::vector<std::string> categories;
  std::vector<std::string> classes;
  bool drop_last = false;
  std::optional<DataFormat> format;
  std::optional<std::int64_t> grid_dimensions;
  ImageSection images;
  std::vector<std::string> inputs;
  NameList keep;
  std::int64_t num_workers = 0;
  std::filesystem::path predict;
  std::optional<bool> prepare;
  bool shuffle = true;
  std::optional<SplitOrder> split;
  TableOptions table;
  NameList target;
  std::filesystem::path test;
  std::string time_dimension;
  TokenSection tokens;
  std::filesystem::path train;
  std::filesystem::path val;
  std::optional<double> val_fraction;
  WindowSection window;
  FULMEN_FIELDS(allow_missing, batch_size, categories, classes, drop_last, format, grid_dimensions, images,
                inputs, keep, num_workers, predict, prepare, shuffle, split, table, target, test,
                time_dimension, tokens, train, val, val_fraction, window)
};

}  // namespace fulmen::detail
