#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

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

}  // namespace fulmen::detail
