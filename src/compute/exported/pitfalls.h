#pragma once

#include "compute/exported/program.h"

namespace fulmen::detail {

/// The call that writes a file which has been checked against its model.
inline constexpr std::string_view checked_export = "fulmen_export.export(model, args, path)";

/// What a plain file shows to have lost of its model, each with its remedy. Both are empty for a sound file.
struct Pitfalls {
  std::string lost_backward;
  std::string lost_input;
};

Pitfalls find_pitfalls(const ExportedProgram& program, const std::filesystem::path& path);

}  // namespace fulmen::detail
