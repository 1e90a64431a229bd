#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "train/runs/remote_store.h"

// What the copy of a run under `remote_dir` and its folder know of each other. docs/reference/resuming.md has
// the rules.
namespace fulmen::detail {

/// Throws unless the option can be used. The error never shows a credential.
void check_remote_dir(const std::string& url);

/// In both places: a line for each fit that has written the run. One copy continues another if its history
/// starts with the other's.
inline constexpr const char* history_name = ".history";
/// Ends the history of a folder that has been fetched, and in which no fit has run since.
inline constexpr std::string_view fetched_line = "fetched\n";

/// In the copy: the index as it was before the files that it lists were sent. It tells those that have
/// arrived ahead of the index from files that someone has put there.
inline constexpr const char* announced_name = ".announced";

/// Adds the fit that is starting in a locked folder.
void enter_history(const std::filesystem::path& folder);
std::optional<std::string> remote_text(RemoteStore& store, const std::string& name);
/// Empty if there is no such run.
std::string remote_history(RemoteStore& store, const std::string& run);

/// Whether a file of a run's folder belongs in the copy.
bool is_copied(const std::filesystem::path& name);

/// Tells the contents that a name has had apart. Empty if there is no such file.
std::string version_of_file(const std::filesystem::path& path);

/// The versions of a folder's files that the run has sent to the copy or fetched from it, by name.
using Uploaded = std::map<std::string, std::string>;
Uploaded read_uploaded(const std::filesystem::path& folder);
void write_uploaded(const std::filesystem::path& folder, const Uploaded& uploaded);

}  // namespace fulmen::detail
