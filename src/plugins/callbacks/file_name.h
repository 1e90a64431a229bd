#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <fulmen/core/metrics.h>

namespace fulmen::detail {

/// A checkpoint's name with fields in braces, such as "{epoch}-{val_loss:.2f}".
class FileNameTemplate {
 public:
  /// Throws if the text makes no sense.
  explicit FileNameTemplate(const std::string& text);

  /// The fields that are neither the epoch nor the step.
  std::vector<std::string> metrics() const;
  /// One flat name, with ".ckpt" at its end.
  std::string fill(std::int64_t epoch, std::int64_t step, const Metrics& metrics, bool insert_names) const;

 private:
  struct Field {
    std::string before;
    std::string name;
    std::string format;
  };

  std::vector<Field> fields_;
  std::string rest_;
};

}  // namespace fulmen::detail
