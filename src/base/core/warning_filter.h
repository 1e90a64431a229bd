#pragma once

#include <string_view>

#include <c10/util/Exception.h>

namespace fulmen::detail {

/// While one lives, it drops those of LibTorch's warnings on this thread that hold a `text`.
class WarningFilter final : public c10::WarningHandler {
 public:
  explicit WarningFilter(std::string_view text) : text_(text) {}

  void process(const c10::Warning& warning) override {
    if (warning.msg().find(text_) == std::string::npos) outer_->process(warning);
  }

 private:
  std::string_view text_;
  c10::WarningHandler* outer_ = c10::WarningUtils::get_warning_handler();
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace fulmen::detail
