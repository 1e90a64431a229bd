#pragma once

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <vector>

#include <fulmen/data/indexed.h>

namespace fulmen {

struct TokenOptions {
  /// The type of a flat file's tokens, such as `torch::kUInt16` or `torch::kUInt32`. An `.npy` file says its
  /// own.
  std::optional<at::ScalarType> dtype = std::nullopt;
  /// What comes before the tokens of each flat file.
  Count header_bytes = 0;
  /// The tokens in a window. It must be set.
  Count length = 0;
  /// The tokens from the start of one window to that of the next; by default, `length`.
  std::optional<Count> stride = std::nullopt;
  /// If it is set, a token that is not below it is an error that names its file and its place.
  std::optional<Count> vocab_size = std::nullopt;
};

/// Windows of int64 tokens as the data, and each token's next as the target. The files are `.npy` or flat,
/// and a folder stands for its `.bin` and `.npy` files. They are mapped, so they may be larger than the
/// memory and must not be rewritten meanwhile. No window spans two files, and what is left at a file's end is
/// not used.
Loader<torch::data::Example<>> token_loader(const std::vector<std::filesystem::path>& files,
                                            const TokenOptions& tokens, const LoaderOptions& options = {});

inline Loader<torch::data::Example<>> token_loader(std::initializer_list<std::filesystem::path> files,
                                                   const TokenOptions& tokens,
                                                   const LoaderOptions& options = {}) {
  return token_loader(std::vector(files), tokens, options);
}

inline Loader<torch::data::Example<>> token_loader(const std::filesystem::path& file,
                                                   const TokenOptions& tokens,
                                                   const LoaderOptions& options = {}) {
  return token_loader({file}, tokens, options);
}

}  // namespace fulmen
