#pragma once

#include <fulmen/data/tokens.h>

namespace fulmen::detail {

/// The windows of some token files, numbered from the first file's to the last's.
class TokenWindows {
 public:
  TokenWindows(const std::vector<std::filesystem::path>& paths, const TokenOptions& options);

  std::int64_t size() const { return size_; }
  /// How many later windows have some of a window's inputs too.
  std::int64_t overlap() const { return stride_ < options_.length ? reach() : 0; }
  /// The same, with its last target.
  std::int64_t reach() const { return options_.length / stride_; }
  torch::data::Example<> operator()(std::int64_t index) const;

 private:
  struct File {
    std::filesystem::path path;
    at::Tensor tokens;
    std::int64_t first_window;
  };

  TokenOptions options_;
  std::int64_t stride_;
  std::vector<File> files_;
  std::int64_t size_ = 0;
};

}  // namespace fulmen::detail
