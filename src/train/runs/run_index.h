#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include <fulmen/core/fields.h>

// The index in a run's folder: a log of the files that the run has saved, wherever they are.
// docs/formats.md describes its form.
namespace fulmen::detail {

struct IndexEntry {
  enum class Kind : std::uint8_t {
    checkpoint,
    /// A file that no run can resume from.
    weights,
    /// A file that goes once the others of its save are in place.
    replaced,
    /// The entries before this one have been carried out.
    done,
    /// A stop request has ended the run at this step.
    stopped,
  };

  Kind kind = Kind::done;
  std::int64_t step = 0;
  std::filesystem::path path = {};
  /// What the callback that saved the file wants to know of it after a resume.
  std::string note = {};
  FULMEN_FIELDS(step, path, note)
};

inline constexpr const char* index_name = "checkpoints.index";

/// Oldest first.
std::vector<IndexEntry> read_index(const std::filesystem::path& folder);
void write_index(const std::filesystem::path& folder, const std::vector<IndexEntry>& entries);
void append_to_index(const std::filesystem::path& folder, const std::vector<IndexEntry>& entries);

}  // namespace fulmen::detail
