#pragma once

#include <csetjmp>
#include <string>
#include <string_view>

#include <torch/types.h>

#include <fulmen/core/error.h>

namespace fulmen::detail {

struct DecodedImage {
  /// By row, column and channel, with red, green and blue as the channels. They are bytes, or uint16.
  at::Tensor pixels;
  /// It is empty if the file has none.
  std::string exif = {};
};

DecodedImage decode_jpeg(std::string_view bytes, std::int64_t max_pixels);
DecodedImage decode_png(std::string_view bytes, std::int64_t max_pixels, bool deep);

inline void expect_pixels(std::int64_t height, std::int64_t width, std::int64_t max_pixels) {
  if (height * width <= max_pixels) return;
  throw Error("its ", height, " by ", width, " pixels are past the limit of ", max_pixels,
              "; shrink it, or raise max_pixels");
}

/// libjpeg and libpng report an error to a function that must not return, and no exception may pass through
/// C.
// NOLINTBEGIN(modernize-avoid-setjmp-longjmp)
class DecoderErrors {
 public:
  /// Runs calls of the library, between which `work` must hold nothing that has a destructor.
  template <class Work>
  void guard(const Work& work) {
    if (setjmp(landing_) != 0) throw Error("it is damaged (", message_, "); replace it or remove it");
    work();
  }

  [[noreturn]] void fail(const char* message) {
    message_ = message;
    std::longjmp(landing_, 1);
  }

 private:
  std::jmp_buf landing_{};
  std::string message_;
};
// NOLINTEND(modernize-avoid-setjmp-longjmp)

}  // namespace fulmen::detail
