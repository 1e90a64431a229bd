#pragma once

#include <filesystem>
#include <string_view>

namespace fulmen::detail {

/// Replaces `path` in one move, so that a crash leaves either the old contents or the new.
void write_file(const std::filesystem::path& path, std::string_view contents);

}  // namespace fulmen::detail
