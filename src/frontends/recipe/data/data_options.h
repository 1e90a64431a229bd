#pragma once

#include <fulmen/arrow/table.h>
#include <fulmen/fulmen.h>

namespace fulmen::detail {

enum class DataFormat : std::uint8_t { arrays, images, table, tokens };
inline std::vector<std::string> option_names(DataFormat /*unused*/) {
  return {"arrays", "images", "table", "tokens"};
}

enum class TokenType : std::uint8_t { uint8, uint16, uint32 };
inline std::vector<std::string> option_names(TokenType /*unused*/) {
  return {"uint8", "uint16", "uint32"};
}

/// The defaults are those of most models that were trained on ImageNet.
struct ImageSection {
  bool augment = true;
  double crop_fraction = 0.875;
  bool gray = false;
  std::int64_t max_pixels = 100'000'000;
  std::vector<double> mean = {0.485, 0.456, 0.406};
  std::int64_t size = 224;
  std::vector<double> std = {0.229, 0.224, 0.225};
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

/// The `data` section. docs/python-models.md describes it.
struct DataOptions {
  bool allow_missing = false;
  std::int64_t batch_size = 32;
  std::vector<std::string> classes;
  bool drop_last = false;
  std::optional<DataFormat> format;
  ImageSection images;
  std::vector<std::string> inputs;
  std::int64_t num_workers = 0;
  std::filesystem::path predict;
  bool shuffle = true;
  TableOptions table;
  std::string target = "y";
  std::filesystem::path test;
  TokenSection tokens;
  std::filesystem::path train;
  std::filesystem::path val;
  std::optional<double> val_fraction;
  FULMEN_FIELDS(allow_missing, batch_size, classes, drop_last, format, images, inputs, num_workers, predict,
                shuffle, table, target, test, tokens, train, val, val_fraction)
};

}  // namespace fulmen::detail
