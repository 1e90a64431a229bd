#pragma once

#include <fulmen/trainer/results.h>

#include "base/core/checkpoint.h"

// The file in which a `Manifest` is kept: a log, which docs/reference/formats.md describes.
namespace fulmen::detail {

struct IndexEntry {
  enum class Kind : std::uint8_t {
    checkpoint,
    /// A file that no run can resume from.
    weights,
    /// A file that goes once the others of its save are in place.
    replaced,
    /// What "best" means from here on.
    best,
    /// The entries before this one have been carried out.
    done,
    /// A stop request has ended the run at this step.
    stopped,
    /// A file that was given as `ckpt_path`.
    pinned,
    /// What the run is, from here on.
    identity,
    /// A commit of as many entries as its step says follows.
    commit,
  };

  Kind kind = Kind::done;
  SavedFile file = {};
  Identity identity = {};
};

inline constexpr const char* index_name = "checkpoints.index";

/// Oldest first. If it has been `fetched`, the files that came with it stand for those outside the folder.
std::vector<IndexEntry> parse_index(const std::filesystem::path& folder, const std::string& contents,
                                    bool fetched = false);
std::string index_text(const std::filesystem::path& folder, const std::vector<IndexEntry>& entries);

/// The name of a run's file in a copy of its `folder`, which takes in those that lie elsewhere.
std::string name_in_copy(const std::filesystem::path& folder, const std::filesystem::path& file);

}  // namespace fulmen::detail
