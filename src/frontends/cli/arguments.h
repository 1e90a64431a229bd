#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "frontends/config/config.h"

namespace fulmen::detail {

struct Arguments {
  std::string command;
  /// The word after "sweep".
  std::string sweep_file;
  std::vector<std::string> configs;
  /// Dotted names and their values, in the order given.
  std::vector<std::pair<std::string, std::string>> settings;
  bool print_config = false;
  /// The text to print, if it was asked for.
  std::optional<std::string> help;
};

/// `footer` ends the help.
Arguments parse_arguments(int argc, const char* const* argv, const std::string& description,
                          const std::string& footer);

/// Applies the files and the flags. Returns the flags that are a sweep's own.
Value::Dict apply_arguments(Config& config, const Arguments& arguments);

}  // namespace fulmen::detail
