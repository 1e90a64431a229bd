#pragma once

#include <filesystem>
#include <string_view>

namespace fulmen::detail {

/// Replaces `path` in one move, so that a crash leaves either the old contents or the new.
void write_file(const std::filesystem::path& path, std::string_view contents);

/// An absolute path without dots or links, so that equal files have equal names.
std::filesystem::path normal_path(const std::filesystem::path& path);

/// Creates the folder if need be, and throws unless files can be made in it.
void expect_writable(const std::filesystem::path& folder);

/// Moves a file that an earlier run has left, if there is one, into the folder "earlier" beside it.
void set_aside(const std::filesystem::path& file);

}  // namespace fulmen::detail
