#pragma once

#include <iomanip>
#include <optional>
#include <sstream>
#include <string>

#include <fulmen/trainer/results.h>

#include "base/core/text.h"

// What ModelCheckpoint keeps of a file in the run's index: who saved it, and with which epoch, score and
// metrics.
namespace fulmen::detail {

inline std::string file_note(const std::string& owner, const CheckpointInfo& file) {
  std::string note = concat(owner, ' ', file.epoch, ' ', number_text(file.score));
  for (const auto& [name, value] : file.metrics) {
    note += concat(' ', std::quoted(name), ' ', number_text(value));
  }
  return note;
}

/// Empty if the note is someone else's.
inline std::optional<CheckpointInfo> read_file_note(const std::string& owner, const std::string& note) {
  const auto number = [](const std::string& text) { return parse_number<double>(text).value_or(0); };
  std::istringstream words(note);
  words.imbue(std::locale::classic());
  CheckpointInfo file;
  std::string name;
  std::string value;
  if (!(words >> name >> file.epoch >> value) || name != owner) return std::nullopt;
  file.score = number(value);
  while (words >> std::quoted(name) >> value) file.metrics[name] = number(value);
  return file;
}

}  // namespace fulmen::detail
