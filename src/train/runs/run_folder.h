#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <vector>

#include "base/core/files.h"
#include "train/runs/run_index.h"

namespace fulmen::detail {

/// A run's folder, locked against other jobs.
class RunFolder {
 public:
  /// Creates the folder if need be, and finishes or clears away what a killed job was writing there.
  explicit RunFolder(const std::filesystem::path& path);
  /// Names that are not free, although the root has no such folder.
  using Taken = std::set<std::string>;
  /// The next free `version_N` under `root`.
  static RunFolder create_next(const std::filesystem::path& root, const Taken& taken);
  /// `name` under `root`, or else the first that is free of "name-2", "name-3" and so on.
  static RunFolder create_free(const std::filesystem::path& root, const std::string& name,
                               const Taken& taken);

  /// Whether a job is using the folder.
  static bool is_locked(const std::filesystem::path& folder);
  /// Whether a fit has used the folder.
  static bool has_index(const std::filesystem::path& folder);
  /// The folder under `root` in which a fit last started or saved.
  static std::optional<std::filesystem::path> newest(const std::filesystem::path& root);
  /// The checkpoints in a run's folder that still exist, newest first.
  static std::vector<std::filesystem::path> checkpoints(const std::filesystem::path& folder);
  /// The latest entry for each of its files that still exists, and for its latest stop, oldest first.
  static std::vector<IndexEntry> live_entries(const std::filesystem::path& folder);

  const std::filesystem::path& path() const { return path_; }

  /// Marks the start of a new run here. An earlier run's checkpoints stay listed until this one has its own.
  void begin_run();
  /// Marks that the run goes on from `checkpoint`, which becomes its newest. `earlier` is what it had saved.
  void resume_run(std::vector<IndexEntry> earlier, IndexEntry checkpoint);
  /// Lists the files of a save that are synced and about to be committed. From here on, a kill loses none.
  void begin_save(const std::vector<IndexEntry>& entries);
  void end_save() const;
  void record_stop(std::int64_t step) const;

 private:
  std::filesystem::path path_;
  Descriptor lock_;
  bool lists_earlier_run_ = false;
};

}  // namespace fulmen::detail
