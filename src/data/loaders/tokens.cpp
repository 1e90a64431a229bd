#include "data/loaders/tokens.h"

#include <algorithm>

#include <fulmen/core/messages.h>

#include "base/core/files.h"
#include "base/core/text.h"
#include "base/formats/mapped_files.h"
#include "base/formats/npy.h"

namespace fulmen {
namespace detail {
namespace {

at::Tensor flat_tokens(const at::Tensor& bytes, const TokenOptions& options) {
  if (!options.dtype)
    throw Error("it is no .npy file, and so does not say the type of its tokens; set dtype");
  const auto width = static_cast<std::int64_t>(c10::elementSize(*options.dtype));
  OptionCheck("token_loader")
      .that(options.header_bytes % width == 0, "header_bytes", options.header_bytes,
            concat("a multiple of ", width));
  if (bytes.numel() % width != 0) {
    throw Error("its ", bytes.numel(), " bytes are no whole number of ",
                c10::getDtypeNames(*options.dtype).first,
                " tokens; check dtype, and that the file is complete");
  }
  return bytes.view(*options.dtype).slice(0, options.header_bytes / width);
}

at::Tensor map_tokens(const std::filesystem::path& path, const TokenOptions& options) {
  const InputFile file(path);
  const std::string start = file.start();
  if (start.starts_with("PK\3\4") || start.starts_with("\x1f\x8b\x08")) {
    throw Error("it is a zip or gzip archive, which cannot be mapped; unpack it");
  }
  // These are 20240520 and 20240801, with which llm.c and its successors start a file.
  if (options.header_bytes == 0 &&
      (start.starts_with("\x88\xd8\x34\x01") || start.starts_with("\xa1\xd9\x34\x01"))) {
    throw Error("it starts with the header of llm.c's files; set header_bytes to 1024");
  }
  const bool is_npy = start.starts_with(npy_magic) || extension_of(path) == ".npy";
  const at::Tensor bytes = map_and_watch(file, path);
  at::Tensor tokens = is_npy ? npy_array(bytes) : flat_tokens(bytes, options);
  if (tokens.dim() != 1 || !at::isIntegralType(tokens.scalar_type(), /*includeBool=*/false)) {
    throw Error("it holds ", tensor_text(tokens), "; tokens must be whole numbers in one dimension");
  }
  return tokens;
}

}  // namespace

TokenWindows::TokenWindows(const std::vector<std::filesystem::path>& paths, const TokenOptions& options)
    : options_(options), stride_(options.stride.value_or(options.length)) {
  const OptionCheck check("token_loader");
  check.at_least(0, "header_bytes", options.header_bytes);
  check.at_least(1, "length", options.length);
  check.at_least(1, "stride", stride_);
  check.at_least(1, "vocab_size", options.vocab_size);
  if (paths.empty()) throw Error("token_loader: there are no files");
  std::vector<std::filesystem::path> too_short;
  for (const std::filesystem::path& path : data_files(paths, {".bin", ".npy"}, "token_loader")) {
    const at::Tensor tokens = reading(path, [&] { return map_tokens(path, options); });
    if (tokens.numel() <= options.length) {
      too_short.push_back(path);
      continue;
    }
    files_.push_back({path, tokens, size_});
    size_ += ((tokens.numel() - options.length - 1) / stride_) + 1;
  }
  if (too_short.empty()) return;
  const std::string fault = concat("token_loader: a window and its target need more than ", options.length,
                                   " tokens, which is too many for ", join(too_short));
  if (files_.empty()) throw Error(fault, "; lower length");
  rank_zero_warn(fault + "; the other files are used");
}

torch::data::Example<> TokenWindows::operator()(std::int64_t index) const {
  const File& file = *std::prev(std::ranges::upper_bound(files_, index, {}, &File::first_window));
  const std::int64_t first = (index - file.first_window) * stride_;
  const at::Tensor window = file.tokens.narrow(0, first, options_.length + 1).to(at::kLong);
  if (options_.vocab_size) {
    const std::span tokens(window.const_data_ptr<std::int64_t>(), static_cast<std::size_t>(window.numel()));
    const auto wrong = std::ranges::find_if(
        tokens, [&](std::int64_t token) { return token < 0 || token >= *options_.vocab_size; });
    if (wrong != tokens.end()) {
      throw Error("token ", first + (wrong - tokens.begin()), " of ", file.path, " is ", *wrong,
                  ", and vocab_size is ", *options_.vocab_size, "; check that, dtype and header_bytes");
    }
  }
  return {window.slice(0, 0, -1), window.slice(0, 1)};
}

}  // namespace detail

Loader<torch::data::Example<>> token_loader(const std::vector<std::filesystem::path>& files,
                                            const TokenOptions& tokens, const LoaderOptions& options) {
  const detail::TokenWindows windows(files, tokens);
  return detail::with_overlap(dataset_loader(windows.size(), windows, options), windows.overlap());
}

}  // namespace fulmen
